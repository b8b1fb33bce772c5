//! A call's parameters. No error repeats a value, since one may be a key.

use control_api::text::{closest, quoted};
use engine::topology::spec::Table;
use engine::topology::{Name, Problem};
use rpc::{Error, Params};
use rustix::io::Errno;
use serde_json::Value as Json;

use super::{Call, refusal};

pub(super) const MIB: u64 = 1 << 20;

pub(super) struct Args(Table);

pub(super) fn invalid(key: &str, cause: &str, remedy: &str) -> Error {
    let problem = Problem::new(format_args!("{key:?} {cause}"), remedy);
    Error::new(Error::INVALID_PARAMS, format!("Invalid parameters: {problem}"))
}

/// Whether a value is null, false, zero or empty, as SPDK's client sends unasked.
fn is_zero(json: &Json) -> bool {
    match json {
        Json::Null => true,
        Json::Bool(flag) => !flag,
        Json::Number(number) => number.as_u64() == Some(0),
        Json::String(text) => text.is_empty(),
        Json::Array(items) => items.is_empty(),
        Json::Object(table) => table.is_empty(),
    }
}

impl Args {
    pub(super) fn of_request(call: &Call, params: &Params) -> Result<Self, Error> {
        Self::new(call, &params.parse()?)
    }

    pub(super) fn new(call: &Call, params: &Json) -> Result<Self, Error> {
        let mut table = match params {
            Json::Object(table) => table.clone(),
            other if is_zero(other) => Table::new(),
            _ => return Err(invalid("params", "is no object", "give the parameters by name")),
        };
        table.retain(|_, value| !value.is_null());
        let lists = |list: &str, key: &str| list.split(' ').any(|it| it == key || it == "*");
        for (key, _) in table.iter().filter(|(k, v)| !lists(call.takes, k) && !is_zero(v)) {
            let key_text = quoted(key);
            if lists(call.ignores, key) {
                tracing::info!("{}: ignoring {key_text}, which means nothing here", call.name);
                continue;
            }
            let remedy = match closest(key, call.takes.split(' ')) {
                Some(meant) => format!("leave it out, or did you mean {meant:?}?"),
                None => "leave it out".to_owned(),
            };
            let cause = format!("{} cannot honour {key_text} here", call.name);
            return Err(refusal(Errno::INVAL, Problem::new(cause, remedy)));
        }
        Ok(Self(table))
    }

    pub(super) fn get(&self, key: &str) -> Option<&Json> {
        self.0.get(key)
    }

    fn read<'a, T>(
        &'a self,
        key: &str,
        read: fn(&'a Json) -> Option<T>,
        expected: &str,
    ) -> Result<Option<T>, Error> {
        let wrong = || invalid(key, "is of the wrong type", &format!("give {expected}"));
        self.get(key).map(|json| read(json).ok_or_else(wrong)).transpose()
    }

    pub(super) fn optional_text(&self, key: &str) -> Result<Option<&str>, Error> {
        self.read(key, Json::as_str, "text")
    }

    pub(super) fn text(&self, key: &str) -> Result<&str, Error> {
        self.optional_text(key)?.ok_or_else(|| invalid(key, "is missing", "give it"))
    }

    pub(super) fn name(&self, key: &str) -> Result<Name, Error> {
        Name::new(self.text(key)?).map_err(|it| refusal(Errno::INVAL, it.under(key)))
    }

    /// A list of texts, which is empty if the key is absent.
    pub(super) fn texts(&self, key: &str) -> Result<Vec<&str>, Error> {
        let texts =
            self.read(key, |it| it.as_array()?.iter().map(Json::as_str).collect(), "a list");
        Ok(texts?.unwrap_or_default())
    }

    pub(super) fn optional_number(&self, key: &str) -> Result<Option<u64>, Error> {
        self.read(key, Json::as_u64, "a whole number that is not negative")
    }

    /// A number of `unit`s, multiplied out. As to SPDK, zero is the same as absent.
    pub(super) fn amount(&self, key: &str, unit: u64) -> Result<Option<u64>, Error> {
        let count = self.optional_number(key)?.filter(|&count| count > 0);
        let too_large = || invalid(key, "is too large", "give less");
        count.map(|count| count.checked_mul(unit).ok_or_else(too_large)).transpose()
    }

    pub(super) fn required_amount(&self, key: &str, unit: u64) -> Result<u64, Error> {
        self.amount(key, unit)?.ok_or_else(|| invalid(key, "is missing or 0", "give more than 0"))
    }

    pub(super) fn flag(&self, key: &str) -> Result<bool, Error> {
        Ok(self.read(key, Json::as_bool, "true or false")?.unwrap_or(false))
    }
}
