//! The topology's JSON Schema, which follows from the specs.
//!
//! It takes every spelling that the daemon takes. It judges each key alone, so what depends on
//! other keys or on the host is left to `check`. It is draft 7, which editors know best.

use serde_json::{Value as Json, json};

use super::VERSION;
use super::settings::Settings;
use super::spec::{Key, Spec, Table};
use crate::{Registry, SectionKinds};
use control_api::MAX_NAME_BYTES;

/// The key by which a JSON file names its schema to an editor.
pub(super) const POINTER: &str = "$schema";

/// The schema of a topology of the kinds in `registry`.
pub fn of_topology(registry: &Registry) -> Json {
    let version = json!({ "description": "The format's version", "enum": [VERSION, VERSION.to_string(), null] });
    let mut others = vec![(POINTER, json!({ "type": "string" })), ("version", version)];
    others.extend(registry.entries().iter().map(|entry| {
        let schema = json!({
            "description": entry.section.about(),
            "type": "object",
            "propertyNames": name(),
            "additionalProperties": resource(entry),
        });
        (entry.section.key(), schema)
    }));
    let mut schema = table(Settings::keys(), &others);
    schema[POINTER] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "vhost-target topology".into();
    schema
}

fn resource(entry: &SectionKinds) -> Json {
    let names: Vec<_> = entry.choices().map(|kind| kind.name).collect();
    if names.is_empty() {
        return table((entry.kinds[0].keys)(), &[]);
    }
    let cases = entry.choices().map(|kind| {
        let word = json!({ "description": kind.about });
        json!({
            "if": { "required": ["kind"], "properties": { "kind": words(&[kind.name]) } },
            "then": table((kind.keys)(), &[("kind", word)]),
        })
    });
    json!({
        "type": "object",
        "required": ["kind"],
        "properties": { "kind": words(&names) },
        "allOf": Json::from_iter(cases),
    })
}

/// A table of `keys` and of the optional `others`, and of nothing else.
fn table(keys: &[Key], others: &[(&str, Json)]) -> Json {
    let mut properties: Table =
        others.iter().map(|(name, schema)| ((*name).to_owned(), or_null(schema.clone()))).collect();
    let mut required = Vec::new();
    for key in keys {
        let mut schema = (key.schema)();
        match (key.default)() {
            None => required.push(key.name),
            Some(Json::Null) => schema = or_null(schema),
            Some(default) => {
                schema = or_null(schema);
                schema["default"] = default;
            }
        }
        schema["description"] = key.help.trim().into();
        properties.insert(key.name.to_owned(), schema);
    }
    json!({
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": false,
    })
}

/// In JSON, a null is an absent key. Adding it to the types keeps a validator's messages exact.
fn or_null(mut schema: Json) -> Json {
    if let Some(choices) = schema.get_mut("anyOf").and_then(Json::as_array_mut) {
        choices.push(json!({ "type": "null" }));
    } else if let Some(types) = schema.get_mut("type") {
        let mut all = types.as_array().cloned().unwrap_or_else(|| vec![types.clone()]);
        all.push("null".into());
        *types = all.into();
    }
    schema
}

/// Any value but null.
pub fn anything() -> Json {
    json!({ "type": ["string", "number", "boolean", "array", "object"] })
}

/// A value that fits any of `choices`.
pub fn either(choices: impl IntoIterator<Item = Json>) -> Json {
    json!({ "anyOf": Json::from_iter(choices) })
}

/// A string that matches `pattern`.
pub fn text(pattern: &str) -> Json {
    json!({ "type": "string", "pattern": pattern })
}

/// A resource's name.
pub fn name() -> Json {
    let mut schema = text(r"^[^\x00-\x20\x7f]([^\x00-\x1f\x7f]*[^\x00-\x20\x7f])?$");
    schema["maxLength"] = MAX_NAME_BYTES.into();
    schema
}

/// A number, also in quotes.
pub fn whole(least: u64, most: u64) -> Json {
    let digits = r"^\s*\+?[0-9_]+\s*$";
    json!({ "type": ["integer", "string"], "minimum": least, "maximum": most, "pattern": digits })
}

/// A number, or text such as `2,4-7`.
pub fn ranges(most: u64) -> Json {
    let mut schema = whole(0, most);
    schema["pattern"] = r"^\s*[0-9][-0-9,\s]*$".into();
    schema
}

/// A boolean in any of its spellings.
pub fn boolean() -> Json {
    let spelt = any_case(&["true", "yes", "on", "1", "false", "no", "off", "0"]);
    json!({ "type": ["boolean", "string", "integer"], "pattern": spelt, "minimum": 0, "maximum": 1 })
}

/// The plain list is what editors offer.
pub fn words(words: &[&str]) -> Json {
    either([json!({ "enum": words }), text(&any_case(words))])
}

/// JSON Schema's patterns have no flags.
fn any_case(words: &[&str]) -> String {
    let letter = |c: char| match c {
        'a'..='z' | 'A'..='Z' => format!("[{}{}]", c.to_ascii_lowercase(), c.to_ascii_uppercase()),
        '.' | '+' | '(' | ')' => format!("[{c}]"),
        _ => c.to_string(),
    };
    let words: Vec<String> = words.iter().map(|word| word.chars().map(letter).collect()).collect();
    format!(r"^\s*({})\s*$", words.join("|"))
}

/// A list, one item alone, or text with commas as a flag spells it.
pub fn list(item: Json) -> Json {
    either([json!({ "type": "array", "items": item }), item, text("^$|,")])
}

/// A table that is the value of a key, or text as a flag spells it.
pub fn nested(keys: &[Key], others: &[(&str, Json)]) -> Json {
    let mut schema = table(keys, others);
    schema["type"] = json!(["object", "string"]);
    schema
}
