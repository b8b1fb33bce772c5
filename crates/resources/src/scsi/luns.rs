//! A controller's `luns`: their keys, and the addresses that they get and keep.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;
use virtio_devices::LunAddress;

use crate::disk::{OnError, Serial};
use crate::limit::DiskLimit;
use control_api::text::quoted;
use engine::topology::spec::{Folder, Spec, Table, nested, spec};
use engine::topology::value::{Value, parsed, wrong_type};
use engine::topology::{Name, Problem, schema};

const MAX_LUNS: usize = 1024;
const MAX_SERIAL_BYTES: usize = 36;

spec! {
    struct LunSpec {
        /// The bdev to serve
        bdev: Name,
        /// The LUN's target, from 0 to 255 [default: 0]
        target: Target = Target(0),
        /// The LUN's number in the target, from 0 to 16383 [default: the one it has, or the first free one]
        lun: Option<Number>,
        /// Refuse writes
        read_only: bool = false,
        /// Up to 36 printable ASCII characters [default: from the bdev's name]
        serial: Option<Serial<MAX_SERIAL_BYTES>>,
        /// Let writes complete before they are durable, until a flush [default: true]
        write_cache: bool = true,
        /// While the LUN's storage is full or out of reach, commands "wait" or "fail" [default: the controller's]
        on_error: Option<OnError>,
        /// Serve a guest that has run before only if this is the disk that it had [default: the controller's]
        verify_disk: Option<bool>,
        /// Any keys of a limit, and the group to share one with
        limit: DiskLimit = DiskLimit::default(),
    }
}

impl LunSpec {
    pub(super) fn serial(&self) -> String {
        self.serial.clone().unwrap_or_else(|| Serial::from_name(&self.bdev)).0
    }

    /// The properties that cannot change under a guest.
    pub(super) fn identity(&self) -> (&Name, String, bool, bool) {
        (&self.bdev, self.serial(), self.read_only, self.write_cache)
    }

    fn given_address(&self) -> Option<LunAddress> {
        LunAddress::new(self.target.0, self.lun?.0)
    }
}

/// A controller's LUNs. No two have one bdev, one serial or one given address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Luns(pub(super) Vec<LunSpec>);

impl Luns {
    pub(super) fn by_address(&self) -> BTreeMap<LunAddress, &LunSpec> {
        self.addresses(&BTreeMap::new()).into_iter().zip(&self.0).collect()
    }

    /// A copy of the list, with numbers filled in if it takes that for the LUNs of `before` to stay
    /// where they are.
    pub(super) fn after(&self, before: &Self) -> Self {
        let (mut pinned, addresses) = (self.clone(), self.addresses(&before.by_address()));
        if addresses != self.addresses(&BTreeMap::new()) {
            for (lun, address) in pinned.0.iter_mut().zip(addresses) {
                lun.lun = Some(Number(address.lun()));
            }
        }
        pinned
    }

    /// A LUN with no number keeps the one that it had, or else gets the first that is free. A number
    /// that is only now being vacated is not free: a guest would take the new disk for the old.
    fn addresses(&self, before: &BTreeMap<LunAddress, &LunSpec>) -> Vec<LunAddress> {
        let given: BTreeSet<_> = self.0.iter().filter_map(LunSpec::given_address).collect();
        let kept: BTreeMap<_, _> = (before.iter().filter(|(address, _)| !given.contains(address)))
            .map(|(&address, lun)| ((&lun.bdev, lun.target.0), address))
            .collect();
        let free_in = |target| {
            (0..=LunAddress::MAX_LUN)
                .filter_map(move |number| LunAddress::new(target, number))
                .filter(|address| !given.contains(address) && !before.contains_key(address))
        };
        let mut free = BTreeMap::new();
        let address = |lun: &LunSpec| {
            let Target(target) = lun.target;
            let known = lun.given_address().or_else(|| kept.get(&(&lun.bdev, target)).copied());
            // A target has room for many times the longest list.
            known.or_else(|| free.entry(target).or_insert_with(|| free_in(target)).next())
        };
        self.0.iter().filter_map(address).collect()
    }

    fn check(&self) -> Result<(), Problem> {
        let (mut bdevs, mut serials, mut addresses) =
            <(BTreeSet<_>, BTreeSet<_>, BTreeSet<_>)>::default();
        for lun in &self.0 {
            let (what, remedy) = if !bdevs.insert(&lun.bdev) {
                (format!("the bdev {}", quoted(lun.bdev.as_str())), "list it once")
            } else if !serials.insert(lun.serial()) {
                let remedy = "give each its own, or the guest takes them for one disk";
                (format!("the serial {}", quoted(&lun.serial())), remedy)
            } else if let Some(address) = lun.given_address().filter(|&a| !addresses.insert(a)) {
                (format!("the address {address}"), "give one another target or lun")
            } else {
                continue;
            };
            return Err(Problem::new(format_args!("two LUNs have {what}"), remedy));
        }
        Ok(())
    }
}

/// The entries of a list of LUNs. A flag gives names between commas, or the list as TOML spells it.
fn entries(json: &Json) -> Result<Vec<Json>, Problem> {
    let list = match json {
        Json::String(text) if text.trim_start().starts_with('[') => {
            let table = toml::from_str::<Table>(&format!("luns = {text}")).ok();
            table.and_then(|table| table.get("luns")?.as_array().cloned())
        }
        Json::String(text) => {
            Some(text.split(',').map(str::trim).filter(|n| !n.is_empty()).map(Json::from).collect())
        }
        _ => json.as_array().cloned(),
    };
    list.ok_or_else(|| wrong_type(json, Luns::EXPECTED))
}

impl Value for Luns {
    const PLACEHOLDER: &'static str = "BDEV,...";
    const EXPECTED: &'static str = "a list such as [\"root\", { bdev = \"data\", lun = 5 }]";

    fn read(json: &Json, folder: Folder) -> Result<Self, Problem> {
        let entries = entries(json)?;
        if entries.len() > MAX_LUNS {
            let cause = format!("there are more than {MAX_LUNS} LUNs");
            return Err(Problem::new(cause, "spread them over several controllers"));
        }
        let read = |(entry, place): (Json, usize)| {
            let table = match entry {
                Json::Object(table) => table,
                name => Table::from_iter([("bdev".to_owned(), name)]),
            };
            nested(&table, &[], folder).map_err(|problem| {
                let keys = problem.place.iter().map(|key| format!(", {key}")).collect::<String>();
                Problem::from_error(format_args!("entry {place}{keys}: {}", problem.message))
            })
        };
        let luns = Self(entries.into_iter().zip(1..).map(read).collect::<Result<_, _>>()?);
        luns.check().map(|()| luns)
    }

    fn write(&self) -> Json {
        let entry = |lun: &LunSpec| match lun.write() {
            table if table.len() == 1 => lun.bdev.write(),
            table => table.into(),
        };
        self.0.iter().map(entry).collect()
    }

    fn schema() -> Json {
        schema::list(schema::nested(LunSpec::keys(), &[]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Target(u8);

impl Value for Target {
    const PLACEHOLDER: &'static str = "NUMBER";
    const EXPECTED: &'static str = "a whole number from 0 to 255";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| text.parse().ok().map(Self))
    }

    fn write(&self) -> Json {
        self.0.into()
    }

    fn schema() -> Json {
        schema::whole(0, u8::MAX.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Number(u16);

impl Value for Number {
    const PLACEHOLDER: &'static str = "NUMBER";
    const EXPECTED: &'static str = "a whole number from 0 to 16383";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| text.parse().ok().filter(|&n| n <= LunAddress::MAX_LUN).map(Self))
    }

    fn write(&self) -> Json {
        self.0.into()
    }

    fn schema() -> Json {
        schema::whole(0, LunAddress::MAX_LUN.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn luns(text: &str) -> Luns {
        Luns::read(&text.into(), None).unwrap()
    }

    fn places(luns: &Luns) -> String {
        let place = |(address, lun): (_, &LunSpec)| format!("{address}={} ", lun.bdev.as_str());
        luns.by_address().into_iter().map(place).collect::<String>().trim_end().into()
    }

    #[test]
    fn numbers_count_up_around_those_that_are_given() {
        let list = luns("['a', { bdev = 'b', lun = 0 }, { bdev = 'c', target = 2 }, 'd']");
        assert_eq!(places(&list), "0:0=b 0:1=a 0:2=d 2:0=c");
        assert_eq!(Luns::read(&list.write(), None), Ok(list));
    }

    #[test]
    fn luns_stay_where_they_are_and_a_number_is_not_reused_at_once() {
        let second = luns("d,c,b").after(&luns("a,b,c"));
        assert_eq!(places(&second), "0:1=b 0:2=c 0:3=d");
        assert_eq!(luns("d,c,b").after(&second), second);
        assert_eq!(places(&luns("b,e").after(&second)), "0:0=e 0:1=b");
        assert_eq!(luns("a,b,c").after(&luns("a,b")).write(), serde_json::json!(["a", "b", "c"]));
    }

    #[test]
    fn a_bad_entry_is_named() {
        for (text, expected) in [
            ("a,a", "two LUNs have the bdev \"a\""),
            ("['a', { bdev = 'b', serial = 'a' }]", "two LUNs have the serial \"a\""),
            ("[{ bdev = 'a', lun = 1 }, { bdev = 'b', lun = 1 }]", "the address 0:1"),
            ("['a', { bdev = 'b', lun = 16384 }]", "entry 2, lun: 16384 is not valid"),
            ("[{ bdev = 'a', readonly = true }]", "did you mean \"read_only\""),
            ("[7]", "entry 1, bdev: this must be text"),
            ("[a", "give a list such as"),
        ] {
            let message = Luns::read(&text.into(), None).unwrap_err().message;
            assert!(message.contains(expected), "{message}");
        }
    }
}
