//! Keys, and `bdev_crypto_*`. A key goes to a private file in the state directory, which a `crypt`
//! spec then names. No reply, error or log line has its bytes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use bdev::{BlockSize, Cipher};
use control_api::text::quoted;
use engine::topology::{Id, Name, Problem};
use rpc::Error;
use rustix::io::Errno;
use serde_json::{Value as Json, json};
use zeroize::Zeroizing;

use super::args::invalid;
use super::{Args, Call, Draft, MethodKind, Reply, Spdk, bdevs, refusal};

const SUFFIX: &str = ".key";
const CIPHER: &str = "AES_XTS";
const TWEAK: &str = "SIMPLE_LBA";

pub(super) const CALLS: &[Call] = &[
    Call::new(
        "accel_crypto_key_create",
        "name cipher key key2 tweak_mode",
        MethodKind::Edit(create_key),
    ),
    Call::new("accel_crypto_key_destroy", "key_name", MethodKind::Edit(destroy_key)),
    Call::new("accel_crypto_keys_get", "key_name", MethodKind::Query(get_keys)),
    Call::new(
        "bdev_crypto_create",
        "base_bdev_name name key_name cipher key key2",
        MethodKind::Edit(create),
    )
    .ignoring("crypto_pmd"),
    Call::new(
        "bdev_crypto_delete",
        "name",
        MethodKind::Edit(|it, args| bdevs::delete(it, args, "crypt")),
    ),
];

fn path_of(draft: &Draft, key: &Name) -> PathBuf {
    draft.spdk.keys.join(key.abbreviated(128) + SUFFIX)
}

fn name_of(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()?.strip_suffix(SUFFIX)
}

/// The key of a `crypt` bdev, if it was given here.
pub(super) fn key_name(draft: &Draft, id: &Id) -> Option<String> {
    let path = PathBuf::from(draft.spec(id)["key_file"].as_str()?);
    name_of(&path).filter(|_| path.parent() == Some(&draft.spdk.keys)).map(str::to_owned)
}

fn existing(draft: &Draft, args: &Args) -> Result<PathBuf, Error> {
    let name = args.name("key_name")?;
    Some(path_of(draft, &name)).filter(|path| path.is_file()).ok_or_else(|| {
        let cause = format!("there is no key named {}", quoted(name.as_str()));
        refusal(Errno::NOENT, Problem::new(cause, "give it with accel_crypto_key_create"))
    })
}

/// Both halves of a call's key, as dm-crypt takes them.
fn secret(args: &Args) -> Result<Zeroizing<Vec<u8>>, Error> {
    if !args.text("cipher")?.eq_ignore_ascii_case(CIPHER) {
        return Err(invalid("cipher", "is not supported", "use AES_XTS"));
    }
    if args.optional_text("tweak_mode")?.is_some_and(|mode| !mode.eq_ignore_ascii_case(TWEAK)) {
        return Err(invalid("tweak_mode", "is not supported", "use SIMPLE_LBA, or leave it out"));
    }
    let mut secret = Zeroizing::new(Vec::with_capacity(64));
    for half in ["key", "key2"] {
        let hex = args.text(half)?;
        let wrong = || invalid(half, "is no key", "give two of 32 or of 64 hexadecimal digits");
        if ![32, 64].contains(&hex.len()) {
            return Err(wrong());
        }
        let digit = |byte: u8| u8::try_from(char::from(byte).to_digit(16)?).ok();
        for &[high, low] in hex.as_bytes().as_chunks().0 {
            secret.push(digit(high).ok_or_else(wrong)? << 4 | digit(low).ok_or_else(wrong)?);
        }
    }
    let (first, second) = secret.split_at(secret.len() / 2);
    if Cipher::AesXtsPlain64.check_key_length(secret.len()).is_err()
        || args.text("key")?.len() != args.text("key2")?.len()
        || first == second
    {
        return Err(invalid("key2", "does not go with \"key\"", "give another of the same length"));
    }
    Ok(secret)
}

/// Writes a private file, which appears whole and durable or not at all.
fn write(spdk: &Spdk, path: &Path, secret: &[u8], replaces: bool) -> io::Result<()> {
    let _writing = spdk.writing.lock();
    durable_file::create_folder(&spdk.keys)?;
    Ok(if replaces { durable_file::replace } else { durable_file::create }(path, secret)?)
}

/// Stores a key. Storing it again is no mistake, since a configuration is run at each start.
fn store(draft: &mut Draft, name: &Name, secret: &[u8]) -> Result<PathBuf, Error> {
    let path = path_of(draft, name);
    match fs::read(&path).map(Zeroizing::new) {
        Ok(stored) if *stored == secret => Ok(path),
        Ok(_) => {
            let cause = format!("another key is named {}", quoted(name.as_str()));
            let remedy = "choose another name, or call accel_crypto_key_destroy";
            Err(refusal(Errno::EXIST, Problem::new(cause, remedy)))
        }
        Err(_) => match write(draft.spdk, &path, secret, false) {
            Ok(()) => {
                draft.written.0.push((path.clone(), None));
                Ok(path)
            }
            Err(error) => Err(unwritable(&path, &error)),
        },
    }
}

/// Stores, beside the keys, something private that no data depends on.
pub(super) fn replace(draft: &mut Draft, path: &Path, contents: &[u8]) -> Result<(), Error> {
    let before = match fs::read(path) {
        Ok(before) => Some(Zeroizing::new(before)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(unwritable(path, &error)),
    };
    draft.written.0.push((path.to_owned(), before));
    write(draft.spdk, path, contents, true).map_err(|error| unwritable(path, &error))
}

/// The private files that a draft has written, each with what it held before.
#[derive(Clone, Default)]
pub(super) struct Written(Vec<(PathBuf, Option<Zeroizing<Vec<u8>>>)>);

impl Written {
    /// Puts the files back as they were, for a draft that is refused.
    pub(super) fn undo(self, spdk: &Spdk) {
        for (path, before) in self.0.into_iter().rev() {
            let undone = match before {
                Some(before) => write(spdk, &path, &before, true),
                None => durable_file::remove(&path).map_err(Into::into),
            };
            if let Some(error) = undone.err().filter(|it| it.kind() != io::ErrorKind::NotFound) {
                tracing::warn!("cannot put {path:?} back as it was: {error}");
            }
        }
    }
}

pub(super) fn unwritable(path: &Path, error: &io::Error) -> Error {
    let remedy = "check the state directory's permissions and free space";
    Problem::new(format_args!("cannot change {path:?}: {error}"), remedy).into()
}

fn create_key(draft: &mut Draft, args: &Args) -> Reply {
    store(draft, &args.name("name")?, &secret(args)?).map(|_| true.into())
}

fn destroy_key(draft: &mut Draft, args: &Args) -> Reply {
    let path = existing(draft, args)?;
    // A file leaves the saved bdevs that it does not mention as they are.
    let mut all = draft.topology.resources.iter().chain(&draft.saved.resources);
    if let Some((user, _)) =
        all.find(|(_, it)| it.write().get("key_file").and_then(Json::as_str) == path.to_str())
    {
        let problem = Problem::new(format_args!("{user} uses the key"), "delete that first");
        return Err(refusal(Errno::BUSY, problem));
    }
    let before = fs::read(&path).map_err(|error| unwritable(&path, &error))?;
    draft.written.0.push((path.clone(), Some(before.into())));
    durable_file::remove(&path).map_err(|error| unwritable(&path, &error.into()))?;
    Ok(true.into())
}

fn get_keys(draft: &Draft, args: &Args) -> Reply {
    let mut paths: Vec<_> = match args.get("key_name") {
        Some(_) => vec![existing(draft, args)?],
        None => {
            draft.spdk.keys.read_dir().into_iter().flatten().flatten().map(|it| it.path()).collect()
        }
    };
    paths.sort();
    let describe = |name| json!({ "name": name, "cipher": CIPHER, "tweak_mode": TWEAK });
    Ok(Json::from_iter(paths.iter().filter_map(|path| name_of(path)).map(describe)))
}

/// The unit of encryption and of the tweak is the base's block, as in SPDK.
fn create(draft: &mut Draft, args: &Args) -> Reply {
    let (name, base) = (args.name("name")?, draft.bdev(args.text("base_bdev_name")?)?);
    let key_file = match args.get("key_name") {
        None if args.get("key").is_some() => store(draft, &name, &secret(args)?)?,
        _ => existing(draft, args)?,
    };
    let sector = draft.block_size(&base);
    let spec = json!({
        "kind": "crypt",
        "base": base.name.as_str(),
        "key_file": key_file.to_str(),
        "sector_size": sector.bytes(),
        "iv_large_sectors": sector != BlockSize::B512,
    });
    bdevs::create(draft, &name, spec)
}
