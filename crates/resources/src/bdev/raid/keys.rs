//! The types of an array's keys.

use pmem_raid::Level;
use serde_json::Value as Json;

use engine::topology::spec::Folder;
use engine::topology::value::{Value, parsed, words, wrong_type};
use engine::topology::{Name, Problem, schema};

const MAX_NAMES: usize = 64;

words! {
    enum LevelWord {
        Linear = "linear",
        Raid0 = "raid0",
        Raid1 = "raid1",
        Raid5 = "raid5",
        Raid6 = "raid6",
        Raid10 = "raid10",
    } unless bare_number
}

fn bare_number(json: &Json) -> Result<(), Problem> {
    match json.as_u64().or_else(|| json.as_str()?.trim().parse().ok()) {
        Some(number @ (0 | 1 | 5 | 6 | 10)) => {
            Err(Problem::new("a level is a word", format_args!("write \"raid{number}\"")))
        }
        _ => Ok(()),
    }
}

impl LevelWord {
    pub(super) fn level(self) -> Level {
        match self {
            Self::Linear => Level::Linear,
            Self::Raid0 => Level::Raid0,
            Self::Raid1 => Level::Raid1,
            Self::Raid5 => Level::Raid5,
            Self::Raid6 => Level::Raid6,
            Self::Raid10 => Level::Raid10,
        }
    }
}

/// A number of members.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count(pub(super) usize);

impl Value for Count {
    const PLACEHOLDER: &'static str = "COUNT";
    const EXPECTED: &'static str = "a number of members";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| text.parse().ok().map(Self))
    }

    fn write(&self) -> Json {
        self.0.into()
    }

    fn schema() -> Json {
        engine::topology::schema::whole(1, 32)
    }
}

/// A list of bdevs, which a flag spells with commas.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names(pub(super) Vec<Name>);

impl Value for Names {
    const PLACEHOLDER: &'static str = "BDEV,...";
    const EXPECTED: &'static str = "a list of bdevs, such as [\"p0\", \"p1\"]";

    fn read(json: &Json, folder: Folder) -> Result<Self, Problem> {
        let names: Vec<Name> = match json {
            Json::Array(names) => names.iter().map(|name| Name::read(name, folder)).collect(),
            Json::String(text) if text.trim().is_empty() => Ok(Vec::new()),
            Json::String(text) => text.split(',').map(|name| Name::new(name.trim())).collect(),
            _ => Err(wrong_type(json, Self::EXPECTED)),
        }?;
        if names.len() > MAX_NAMES {
            let remedy = "an array has at most 32 members";
            return Err(Problem::new(format_args!("there are more than {MAX_NAMES}"), remedy));
        }
        Ok(Self(names))
    }

    fn write(&self) -> Json {
        self.0.iter().map(Name::write).collect()
    }

    fn schema() -> Json {
        schema::list(Name::schema())
    }
}
