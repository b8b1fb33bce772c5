//! The types that keys hold, and the spellings each accepts.
//!
//! Every type also reads from text, which is how command-line flags arrive.

use std::borrow::Cow;
use std::net::IpAddr;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use serde_json::Value as Json;

use super::spec::Folder;
use super::{Name, Problem, schema};
use control_api::text::{is_unprintable, quoted, suggest};

/// Linux's PATH_MAX, less the terminator.
const MAX_PATH_BYTES: usize = 4095;

/// A type that a key of a spec can have.
pub trait Value: Sized + PartialEq {
    /// Stands for the value in a usage line.
    const PLACEHOLDER: &'static str;
    /// Completes the advice "give ...".
    const EXPECTED: &'static str;

    /// Reads any accepted spelling.
    fn read(json: &Json, folder: Folder) -> Result<Self, Problem>;

    /// The standard spelling.
    fn write(&self) -> Json;

    /// A JSON Schema that takes all that [`Self::read`] does, and as little else as is practical.
    fn schema() -> Json {
        schema::anything()
    }

    /// What leaving the key out means, if the type itself can say.
    fn absent() -> Option<Self> {
        None
    }
}

/// The problem with a value that is not what is `expected`.
pub fn wrong_type(json: &Json, expected: &str) -> Problem {
    let found = match json {
        Json::Array(_) => "a list".into(),
        Json::Object(_) => "a table".into(),
        Json::String(text) => quoted(text),
        other => other.to_string(),
    };
    Problem::new(format_args!("{found} is not valid here"), format_args!("give {expected}"))
}

/// A string, or the digits of a number.
pub fn text<'a, T: Value>(json: &'a Json) -> Result<Cow<'a, str>, Problem> {
    match json {
        Json::String(text) => Ok(text.into()),
        Json::Number(number) => Ok(match number.as_f64() {
            Some(float) if number.is_f64() => float.to_string().into(),
            _ => number.to_string().into(),
        }),
        _ => Err(wrong_type(json, T::EXPECTED)),
    }
}

/// A string, for a key whose every character counts. A number has lost its spelling by now: `1.10`
/// and `1.1` are one, and so are `2024_001` and `2024001`.
pub fn verbatim<T: Value>(json: &Json) -> Result<&str, Problem> {
    match json {
        Json::String(text) => Ok(text),
        Json::Number(_) | Json::Bool(_) => {
            Err(Problem::new("this must be text", "put it in quotes"))
        }
        _ => Err(wrong_type(json, T::EXPECTED)),
    }
}

/// Reads a `T` from trimmed text with `parse`, which need not explain a failure.
pub fn parsed<T: Value>(json: &Json, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, Problem> {
    parse(text::<T>(json)?.trim()).ok_or_else(|| wrong_type(json, T::EXPECTED))
}

/// The position in `words` of the word in `json`, in any letter case.
pub fn word(json: &Json, words: &[&str]) -> Result<usize, Problem> {
    let given = json.as_str().ok_or_else(|| wrong_type(json, &words.join(" or ")))?.trim();
    words.iter().position(|word| word.eq_ignore_ascii_case(given)).ok_or_else(|| {
        Problem::new(format_args!("unknown value {}", quoted(given)), suggest(given, words))
    })
}

/// Declares an enum that is written as one of a few words. `unless` names a function that knows a
/// likelier mistake than a misspelt word.
#[macro_export]
macro_rules! words {
    ($(#[$attribute:meta])* enum $name:ident { $($variant:ident = $word:literal),+ $(,)? } $(unless $mistake:path)?) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[allow(missing_docs, unreachable_pub, reason = "the type may be private")]
        pub enum $name { $(#[doc = concat!("Written as `", $word, "`.")] $variant),+ }

        #[allow(unreachable_pub, reason = "the type may be private")]
        impl $name {
            /// The standard spelling.
            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        impl $crate::topology::value::Value for $name {
            const PLACEHOLDER: &'static str = "WORD";
            const EXPECTED: &'static str = concat!("one of" $(, " \"", $word, "\"")+);

            fn read(
                json: &$crate::Json,
                _: $crate::topology::spec::Folder,
            ) -> Result<Self, $crate::topology::Problem> {
                $($mistake(json)?;)?
                let index = $crate::topology::value::word(json, &[$($word),+])?;
                Ok([$(Self::$variant),+][index])
            }

            fn write(&self) -> $crate::Json {
                self.word().into()
            }

            fn schema() -> $crate::Json {
                $crate::topology::schema::words(&[$($word),+])
            }
        }
    };
}
pub use crate::words;

impl<T: Value> Value for Option<T> {
    const PLACEHOLDER: &'static str = T::PLACEHOLDER;
    const EXPECTED: &'static str = T::EXPECTED;

    fn read(json: &Json, folder: Folder) -> Result<Self, Problem> {
        T::read(json, folder).map(Some)
    }

    fn write(&self) -> Json {
        self.as_ref().map_or(Json::Null, T::write)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }

    fn schema() -> Json {
        T::schema()
    }
}

/// A list, which a flag spells with commas. One item needs no brackets.
impl<T: Value> Value for Vec<T> {
    const PLACEHOLDER: &'static str = "LIST";
    const EXPECTED: &'static str = T::EXPECTED;

    fn read(json: &Json, folder: Folder) -> Result<Self, Problem> {
        match json {
            Json::Array(items) => items.iter().map(|item| T::read(item, folder)).collect(),
            Json::String(text) if text.is_empty() => Ok(Self::new()),
            Json::String(text) => {
                text.split(',').map(|item| T::read(&item.trim().into(), folder)).collect()
            }
            _ => T::read(json, folder).map(|item| vec![item]),
        }
    }

    fn write(&self) -> Json {
        self.iter().map(T::write).collect()
    }

    fn schema() -> Json {
        schema::list(T::schema())
    }
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Whole<const MIN: u32, const MAX: u32, T = u32>(pub T);

impl<const MIN: u32, const MAX: u32, T> Value for Whole<MIN, MAX, T>
where
    T: Copy + PartialEq + TryFrom<u32> + Into<Json>,
{
    const PLACEHOLDER: &'static str = "NUMBER";
    const EXPECTED: &'static str = "a whole number";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        let number = text::<Self>(json)?.trim().replace('_', "").parse().ok();
        let number = number.filter(|n| (MIN..=MAX).contains(n)).and_then(|n| T::try_from(n).ok());
        number
            .map(Self)
            .ok_or_else(|| wrong_type(json, &format!("a whole number from {MIN} to {MAX}")))
    }

    fn write(&self) -> Json {
        self.0.into()
    }

    fn schema() -> Json {
        schema::whole(MIN.into(), MAX.into())
    }
}

impl Value for bool {
    const PLACEHOLDER: &'static str = "BOOL";
    const EXPECTED: &'static str = "true or false";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        if let Json::Bool(value) = json {
            return Ok(*value);
        }
        parsed(json, |text| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        })
    }

    fn write(&self) -> Json {
        (*self).into()
    }

    fn schema() -> Json {
        schema::boolean()
    }
}

impl Value for Name {
    const PLACEHOLDER: &'static str = "NAME";
    const EXPECTED: &'static str = "a name";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        Self::new(verbatim::<Self>(json)?)
    }

    fn write(&self) -> Json {
        self.as_str().into()
    }

    fn schema() -> Json {
        schema::name()
    }
}

impl Value for Duration {
    const PLACEHOLDER: &'static str = "TIME";
    const EXPECTED: &'static str = "a time with its unit, such as \"50us\", \"10ms\" or \"5s\"";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        // To humantime, `5M` is five months.
        parsed(json, |text| humantime::parse_duration(text).ok().filter(|_| !text.contains('M')))
    }

    fn write(&self) -> Json {
        humantime::format_duration(*self).to_string().into()
    }

    fn schema() -> Json {
        schema::either([
            schema::text(r"^\s*(0|[0-9].*[^0-9\s])\s*$"),
            serde_json::json!({ "const": 0 }),
        ])
    }
}

/// Always absolute and UTF-8, so that it means the same in the daemon and in the saved state.
impl Value for IpAddr {
    const PLACEHOLDER: &'static str = "ADDRESS";
    const EXPECTED: &'static str = "an IP address such as \"192.0.2.1\" or \"2001:db8::1\"";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| text.parse().ok())
    }

    fn write(&self) -> Json {
        self.to_string().into()
    }

    fn schema() -> Json {
        schema::text(r"^\s*[0-9A-Fa-f:.]+\s*$")
    }
}

impl Value for PathBuf {
    const PLACEHOLDER: &'static str = "PATH";
    const EXPECTED: &'static str = "the path of a file";

    fn read(json: &Json, folder: Folder) -> Result<Self, Problem> {
        let text = verbatim::<Self>(json)?;
        let refuse = |cause: &str, remedy: &str| {
            Err(Problem::new(format_args!("the path {} {cause}", quoted(text)), remedy))
        };
        let given = Path::new(text);
        if given.file_name().is_none() || text.ends_with('/') {
            return refuse("names no file", "end it with a file name");
        }
        if text.starts_with("~/") {
            return refuse("begins with ~, which only a shell expands", "write the folder in full");
        }
        let path = match folder {
            Some(folder) if given.is_relative() => join(folder, given),
            None if given.is_relative() => return refuse("is relative", "give an absolute path"),
            _ => given.components().collect(),
        };
        match path.to_str() {
            None => refuse("is in a folder whose name is not UTF-8", "use another folder"),
            Some(path) if path.contains(is_unprintable) => {
                refuse("has a control character", "rename the file or folder")
            }
            Some(path) if path.len() > MAX_PATH_BYTES => refuse("is too long", "use a shorter one"),
            Some(_) => Ok(path),
        }
    }

    fn write(&self) -> Json {
        self.to_string_lossy().into()
    }

    fn schema() -> Json {
        schema::text("[^/]$")
    }
}

/// Resolves leading `..` in the text, which is sound because `folder` has no symbolic links.
fn join(folder: &Path, relative: &Path) -> PathBuf {
    let mut path = folder.to_owned();
    let mut parts = relative.components().filter(|part| *part != Component::CurDir).peekable();
    while parts.next_if_eq(&Component::ParentDir).is_some() {
        path.pop();
    }
    path.extend(parts);
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capital_m_is_neither_minutes_nor_months() {
        let read = |text: &str| Duration::read(&text.into(), None).ok();
        assert_eq!([read("5m"), read("5M")], [Some(Duration::from_secs(300)), None]);
    }

    #[test]
    fn relative_paths_start_at_the_folder_and_have_one_spelling() {
        for (given, meant) in [
            ("a.raw", "/etc/vm/a.raw"),
            ("./x//a.raw", "/etc/vm/x/a.raw"),
            ("../a.raw", "/etc/a.raw"),
            ("link/../a.raw", "/etc/vm/link/../a.raw"),
            ("/srv/./a.raw", "/srv/a.raw"),
        ] {
            let path = PathBuf::read(&given.into(), Some(Path::new("/etc/vm"))).unwrap();
            assert_eq!(path.to_str(), Some(meant));
        }
    }

    #[test]
    fn paths_that_cannot_mean_what_was_meant_are_refused() {
        for given in ["", "/", "dir/", "..", "~/a.raw", "a\0b", "a\nb"] {
            assert!(PathBuf::read(&given.into(), Some(Path::new("/etc"))).is_err(), "{given:?}");
        }
        assert!(PathBuf::read(&"a.raw".into(), None).is_err());
    }
}
