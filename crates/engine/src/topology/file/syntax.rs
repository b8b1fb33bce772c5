//! Parses TOML or JSON into one tree of values, and remembers where each key was written.

use std::collections::BTreeMap;

use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, ast};
use serde_json::Value as Json;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::topology::Problem;
use crate::topology::spec::Table;
use control_api::text::quoted;

const MAX_NESTING: usize = 16;

/// Text that is no tree of values.
pub(super) struct SyntaxError {
    pub(super) offset: usize,
    pub(super) problem: Problem,
}

impl SyntaxError {
    fn new(offset: usize, cause: impl std::fmt::Display, remedy: &str) -> Self {
        Self { offset, problem: Problem::new(cause, remedy) }
    }
}

/// The byte offsets of a key and of the keys inside it.
#[derive(Debug, Default)]
pub(super) struct Offsets {
    own: usize,
    inner: BTreeMap<String, Offsets>,
}

impl Offsets {
    pub(super) fn has(&self, section: &str, name: &str) -> bool {
        self.inner.get(section).is_some_and(|section| section.inner.contains_key(name))
    }

    /// Where the innermost key of `place` that is in the text was written.
    pub(super) fn find(&self, place: &[String]) -> Option<usize> {
        let mut table = self;
        let mut found = None;
        for key in place {
            let Some(inner) = table.inner.get(key) else { break };
            (table, found) = (inner, Some(inner.own));
        }
        found
    }
}

type Parsed = Result<(Json, Offsets), SyntaxError>;

/// JSON is told by its first character, whatever the file is called.
pub(super) fn parse(text: &str) -> Parsed {
    let start = text.trim_start();
    let is_json_list =
        start.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'));
    if start.starts_with(['{', '/']) || is_json_list { parse_json(text) } else { parse_toml(text) }
}

fn parse_toml(text: &str) -> Parsed {
    let table = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let cause = format!("not valid TOML: {}", error.message());
        SyntaxError::new(offset, cause, toml_remedy(text, offset, error.message()))
    })?;
    from_toml(text, &Spanned::new(table.span(), DeValue::Table(table.into_inner())), 0, 0)
}

fn toml_remedy(text: &str, offset: usize, message: &str) -> &'static str {
    let start = text.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let value = line.split_once('=').map(|(_, value)| value.trim_start());
    if message.contains("duplicate") {
        "keep only one of the two"
    } else if line.contains('\r') {
        "save the file with LF or CRLF line ends"
    } else if line.starts_with("```") {
        "remove the Markdown fence around the text"
    } else if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "replace the non-breaking space on this line with a plain one"
    } else if message.contains("escape") {
        "double each backslash, or use 'single quotes'"
    } else if line.contains("mode") && message.contains("zero") {
        "put the mode in quotes, as in socket_mode = \"0660\""
    } else if value.is_some_and(|value| !value.starts_with(['"', '\'', '[', '{'])) {
        "put the value in quotes, as in size = \"256M\""
    } else {
        "write [section.NAME] or key = \"value\", and begin a comment with #"
    }
}

fn from_toml(text: &str, value: &Spanned<DeValue>, offset: usize, depth: usize) -> Parsed {
    check_depth(offset, depth)?;
    let as_written = || Json::from(&text[value.span()]);
    let json = match value.get_ref() {
        DeValue::Table(entries) => {
            let mut entries: Vec<_> = entries.iter().collect();
            entries.sort_by_key(|(key, _)| key.span().start);
            return table(entries.into_iter().map(|(key, value)| {
                let offset = key.span().start;
                (&**key.get_ref(), offset, from_toml(text, value, offset, depth + 1))
            }));
        }
        DeValue::Array(items) => {
            list(items.iter().map(|item| from_toml(text, item, offset, depth + 1)))?
        }
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Boolean(value) => (*value).into(),
        // An octal number can only be a mode, which must keep its digits.
        DeValue::Integer(integer) if integer.radix() == 8 => as_written(),
        DeValue::Integer(integer) => i64::from_str_radix(integer.as_str(), integer.radix())
            .map_or_else(|_| as_written(), Json::from),
        DeValue::Float(float) => float.as_str().parse().map_or_else(|_| as_written(), Json::Number),
        DeValue::Datetime(_) => as_written(),
    };
    Ok((json, Offsets::default()))
}

fn parse_json(text: &str) -> Parsed {
    // Comments, trailing commas and the like have one meaning. A missing comma may be a lost line.
    let options = ParseOptions { allow_missing_commas: false, ..ParseOptions::default() };
    let parsed = jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &options);
    let parsed = parsed.map_err(|error| {
        let cause = format!("not valid JSON: {}", error.kind());
        SyntaxError::new(error.range().start, cause, "check the quotes, commas and brackets here")
    })?;
    match parsed.value {
        Some(value @ ast::Value::Object(_)) => from_json(&value, 0),
        Some(other) => {
            Err(SyntaxError::new(other.start(), "a topology is one JSON object", "begin it with {"))
        }
        None => table([].into_iter()),
    }
}

fn from_json(value: &ast::Value, depth: usize) -> Parsed {
    check_depth(value.start(), depth)?;
    let json = match value {
        ast::Value::Object(object) => {
            let entries = object.properties.iter();
            return table(
                entries.map(|p| (p.name.as_str(), p.start(), from_json(&p.value, depth + 1))),
            );
        }
        ast::Value::Array(array) => {
            list(array.elements.iter().map(|item| from_json(item, depth + 1)))?
        }
        ast::Value::StringLit(text) => text.value.as_ref().into(),
        ast::Value::NumberLit(digits) => number(digits.value),
        ast::Value::BooleanLit(boolean) => boolean.value.into(),
        ast::Value::NullKeyword(_) => Json::Null,
    };
    Ok((json, Offsets::default()))
}

fn check_depth(offset: usize, depth: usize) -> Result<(), SyntaxError> {
    if depth <= MAX_NESTING {
        return Ok(());
    }
    let cause = format!("values nest more than {MAX_NESTING} deep");
    Err(SyntaxError::new(offset, cause, "check the brackets"))
}

fn table<'a>(entries: impl Iterator<Item = (&'a str, usize, Parsed)>) -> Parsed {
    let (mut table, mut offsets) = (Table::new(), Offsets::default());
    for (key, own, parsed) in entries {
        let (value, inner) = parsed?;
        if table.insert(key.to_owned(), value).is_some() {
            let cause = format!("duplicate key {}", quoted(key));
            return Err(SyntaxError::new(own, cause, "keep only one of the two"));
        }
        offsets.inner.insert(key.to_owned(), Offsets { own, ..inner });
    }
    Ok((table.into(), offsets))
}

fn list(items: impl Iterator<Item = Parsed>) -> Result<Json, SyntaxError> {
    items.map(|item| Ok(item?.0)).collect()
}

/// What JSON has no number for stays text, for the key's own type to judge.
fn number(digits: &str) -> Json {
    digits.parse().map_or_else(|_| digits.into(), Json::Number)
}
