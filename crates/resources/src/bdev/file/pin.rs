//! Which file a saved bdev had, so that a guest gets neither another's nor a part of its own.
//!
//! A raw file holds no identity, and putting another in its place is how an operator restores or
//! moves one. So a file that is not the pinned one is refused only where that is surely a mistake.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use bdev::{Bdev, File, Fingerprint};
use serde::{Deserialize, Serialize};

use super::content;
use super::watch::Notes;
use crate::Context;
use engine::Pins;
use engine::topology::size::Size;
use engine::topology::{Id, Problem};

#[derive(Deserialize, Serialize)]
#[serde(remote = "Fingerprint")]
struct StoredFingerprint {
    device: Option<String>,
    inode: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(in crate::bdev) struct Pin {
    pub(super) path: PathBuf,
    #[serde(with = "StoredFingerprint")]
    pub(super) file: Fingerprint,
    /// The file that the bdev had before it took another bdev's. That bdev learns of the swap from
    /// this.
    #[serde(with = "StoredFingerprint")]
    former: Fingerprint,
    length: u64,
    pub(super) writable: bool,
    /// The mount point that a regular file was under.
    mount: Option<PathBuf>,
    /// When this file was first pinned, in seconds since 1970.
    since: u64,
}

/// What shows that the file at a bdev's path is the wrong one.
#[derive(Debug, PartialEq)]
enum Mistake<'a> {
    /// The file belongs to the bdev with this id.
    Traded(&'a str),
    OtherDevice,
    /// The file lies under, or hides, the mount point that had the pinned one.
    Shadowed,
    Shorter,
    /// The pinned file left the path while it was served.
    Displaced,
    /// The file holds only zeros, and the pinned one may have held data.
    Blank,
}

impl Pin {
    /// The pin that the file at `path` is judged by: the bdev's own, unless it has been given
    /// another path and file, and otherwise that of the bdev that had the path. A new, blank file
    /// has none.
    pub(in crate::bdev) fn saved(path: &Path, cx: &Context) -> Option<Self> {
        let is_blank = || !fs::metadata(path).is_ok_and(|it| !it.is_file() || it.len() > 0);
        if cx.options.may_create && is_blank() {
            return None;
        }
        let is_own = |pin: &Self| pin.path == path || pin.file.matches(&Fingerprint::at(path));
        let by_path = || {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let mut candidates = mentioning(cx.pins, &name).into_iter();
            candidates.find(|(_, pin)| pin.path == path).map(|(_, pin)| pin)
        };
        cx.pins.get(cx.id).filter(is_own).or_else(by_path)
    }

    /// The length that `file` had, if it is the pinned one.
    pub(super) fn length_of(&self, file: impl AsFd) -> Option<u64> {
        self.file.matches(&Fingerprint::of(file)).then_some(self.length)
    }

    /// Judges `file`, which is not the pinned one, by what became of that. The pinned one may well
    /// be blank, since its guest can discard all of it.
    fn judge_successor(&self, file: &File, cx: &Context) -> Option<Mistake<'static>> {
        let (notes, options) = (Notes::of(&self.file, cx.state_dir), cx.options);
        if options.is_rebuilt_above || options.erase && content::is_blank(file) {
            return None;
        }
        if notes.displaced.exists() {
            return Some(Mistake::Displaced);
        }
        (!options.is_checked_above && !notes.blank.exists() && content::is_blank(file))
            .then_some(Mistake::Blank)
    }

    fn of(file: &File, path: &Path) -> Self {
        let (fingerprint, now) = (Fingerprint::of(file), SystemTime::now());
        Self {
            path: path.to_owned(),
            mount: mount_point(path).filter(|_| path.is_file()),
            file: fingerprint,
            former: Fingerprint::default(),
            length: file.length(),
            writable: !file.info().read_only(),
            since: now.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs()),
        }
    }

    /// Judges `found`, which was last changed at `changed`. An array tells its members apart and
    /// judges a new one, wherever they are.
    fn judge<'a>(
        &self,
        (found, changed): (&Self, u64),
        owner: Option<&'a str>,
        is_rebuilt_above: bool,
    ) -> Option<Mistake<'a>> {
        let shorter = (found.length < self.length).then_some(Mistake::Shorter);
        let is_remounted = self
            .mount
            .as_ref()
            .zip(found.mount.as_ref())
            .is_some_and(|(a, b)| a != b && (a.starts_with(b) || b.starts_with(a)));
        match (owner, &self.file.device, &found.file.device) {
            _ if found.file.matches(&self.file) => shorter,
            _ if is_rebuilt_above => None,
            (Some(owner), ..) => Some(Mistake::Traded(owner)),
            (_, Some(before), Some(now)) if before != now => Some(Mistake::OtherDevice),
            // A copy that was made since, as in moving a filesystem, is younger.
            _ if is_remounted && changed < self.since => Some(Mistake::Shadowed),
            _ => shorter,
        }
    }
}

/// The highest folder above `path` that is on the same filesystem.
fn mount_point(path: &Path) -> Option<PathBuf> {
    let (path, device) =
        (path.canonicalize().ok()?, |path: &Path| Some(path.metadata().ok()?.dev()));
    let own = device(&path)?;
    path.ancestors().take_while(|it| device(it) == Some(own)).last().map(Path::to_owned)
}

/// Pins `file`, which is open at `path`, unless it is wrongly in the place of the `saved` one.
pub(in crate::bdev) fn check_and_pin(
    file: &File,
    path: &Path,
    saved: Option<&Pin>,
    cx: &Context,
) -> Result<(), Problem> {
    let mut found = Pin::of(file, path);
    // A guest may write from now on. Most files have no such note.
    let forget_blank = |pin: &Pin| drop(fs::remove_file(Notes::of(&pin.file, cx.state_dir).blank));
    forget_blank(&found);
    let Some(saved) = saved else {
        cx.pin(found);
        return Ok(());
    };
    let is_own = found.file.matches(&saved.file);
    let pins = if is_own { Vec::new() } else { mentioning_file(cx.pins, &found.file) };
    // Readers may share a file, so one that is still at its other path has not been traded.
    let has_lost_it = |pin: &Pin| {
        pin.former.matches(&found.file)
            || pin.file.matches(&found.file) && !Fingerprint::at(&pin.path).matches(&found.file)
    };
    let mut others = pins.iter().filter(|(_, pin)| pin.path != path);
    let owner = others.find(|(_, pin)| has_lost_it(pin)).map(|(id, _)| id.as_str());
    let changed = fs::metadata(path).map_or(0, |it| it.ctime().try_into().unwrap_or(0));
    let is_exempt = cx.options.adopt || cx.handover.is_some();
    let mistake = saved.judge((&found, changed), owner, cx.options.is_rebuilt_above);
    let is_other = !is_exempt && !is_own;
    let mistake = mistake.or_else(|| is_other.then(|| saved.judge_successor(file, cx)).flatten());
    if let Some(mistake) = mistake.filter(|_| !is_exempt) {
        return Err(refusal(&mistake, saved, &found, cx.id));
    }
    if is_own {
        (found.since, found.former) = (saved.since, saved.former.clone());
    } else if owner.is_some() {
        found.former = saved.file.clone();
    }
    forget_blank(saved);
    if file.is_cut_short() {
        found.length = found.length.max(saved.length);
    }
    cx.pin(found);
    Ok(())
}

/// Records that the running bdev's file has grown.
pub(super) fn pin_length(file: &File, cx: &Context) {
    if let Some(pin) = cx.pins.get::<Pin>(cx.id) {
        cx.pin(Pin { length: pin.length.max(file.length()), ..pin });
    }
}

fn refusal(mistake: &Mistake, saved: &Pin, found: &Pin, id: &Id) -> Problem {
    let device = |pin: &Pin| pin.file.device.clone().unwrap_or_default();
    let (cause, remedy) = match mistake {
        Mistake::Traded(owner) => (
            format!("is now what {owner} had, and not this bdev's own"),
            "put each back at its path, or correct all their paths in one `apply`",
        ),
        Mistake::OtherDevice => (
            format!("is now the device {:?}, and was {:?}", device(found), device(saved)),
            "give the device's path under /dev/disk/by-id",
        ),
        Mistake::Shadowed => (
            format!(
                "is an older file than the one that was served, which was under the mount point {:?}",
                saved.mount.as_deref().unwrap_or(Path::new("/"))
            ),
            "mount the filesystems as they were",
        ),
        Mistake::Displaced => (
            "may lack writes, since the file that was served there was moved, removed or replaced \
             while in use"
                .to_owned(),
            "look for that file, which a clean stop saves beside the path as NAME.rescued-N if it \
             was removed, and set the path to it",
        ),
        Mistake::Blank => {
            ("is a blank file, and not the one that was served".to_owned(), "put that file back")
        }
        Mistake::Shorter => (
            format!(
                "was cut short: it holds {}, and held {}",
                Size(found.length),
                Size(saved.length)
            ),
            "put the whole file back",
        ),
    };
    let problem = adoptable(&found.path, &cause, remedy, id);
    // Each try would hold another's block device for a moment, and have udev scan it again.
    if found.mount.is_some() { problem.passing() } else { problem }
}

/// A refusal that `--adopt` overrides.
pub(super) fn adoptable(path: &Path, cause: &str, remedy: &str, id: &Id) -> Problem {
    let remedy = format!("{remedy}, or give `--adopt {id}` to serve it as it is");
    Problem::new(format_args!("{path:?} {cause}"), remedy).under("path")
}

/// The pins that have `text` in some field. This spares parsing the pins of all other files.
fn mentioning(pins: &Pins, text: &str) -> Vec<(String, Pin)> {
    let quoted = serde_json::json!(text).to_string();
    pins.containing(&quoted[1..quoted.len() - 1])
}

/// All the pins whose present or former file [matches](Fingerprint::matches) `file`, and maybe
/// more.
fn mentioning_file(pins: &Pins, file: &Fingerprint) -> Vec<(String, Pin)> {
    [&file.inode, &file.device].into_iter().flatten().flat_map(|it| mentioning(pins, it)).collect()
}

/// Whether a saved bdev has had the file at `path`, under any name or path.
pub(super) fn is_pinned(path: &Path, pins: &Pins) -> bool {
    path.exists() && {
        let found = Fingerprint::at(path);
        mentioning_file(pins, &found).iter().any(|(_, pin)| pin.file.matches(&found))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pin(device: Option<&str>, inode: Option<&str>, mount: Option<&str>) -> Pin {
        Pin {
            path: "/srv/vms/a".into(),
            file: Fingerprint { device: device.map(Into::into), inode: inode.map(Into::into) },
            former: Fingerprint::default(),
            length: 4096,
            writable: true,
            mount: mount.map(Into::into),
            since: 100,
        }
    }

    #[test]
    fn another_device_is_refused_unless_it_has_no_name_or_an_array_judges_it() {
        let [own, other, nameless] = [Some("a"), Some("b"), None].map(|it| pin(it, None, None));
        assert_eq!(own.judge((&own, 0), None, false), None);
        assert_eq!(own.judge((&other, 0), None, false), Some(Mistake::OtherDevice));
        assert_eq!(own.judge((&other, 0), Some("bdev.b"), true), None);
        assert_eq!(own.judge((&nameless, 0), None, false), None);
    }

    #[test]
    fn an_old_file_under_a_mount_point_is_refused_and_a_later_copy_is_not() {
        let own = pin(None, Some("1"), Some("/srv/vms"));
        let [below, beside] = ["/", "/srv/vms"].map(|mount| pin(None, Some("2"), Some(mount)));
        assert_eq!(own.judge((&below, 99), None, false), Some(Mistake::Shadowed));
        assert_eq!(own.judge((&below, 101), None, false), None);
        assert_eq!(own.judge((&beside, 99), None, false), None);
    }
}
