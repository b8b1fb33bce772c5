//! The subcommands and flags of `create` and `set`, built from the specs' keys.

use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches, Subcommand};
use control_api::DAEMON;
use engine::SectionKinds;
use engine::topology::settings::Settings;
use engine::topology::spec::{Key, Spec, Table};
use engine::topology::value::Value;
use engine::topology::{Name, Problem, Section};
use serde_json::Value as Json;

/// The flags that stand for keys, as against `--force` and the like.
const KEYS: &str = "keys";

/// `KIND NAME --key value ...`.
#[derive(Debug)]
pub(super) struct Edit<const SET: bool> {
    pub(super) kind: String,
    pub(super) name: String,
    pub(super) keys: Table,
}

pub(super) type Create = Edit<false>;
pub(super) type Set = Edit<true>;

/// Reads a flag as the same key in a file would be read.
pub(crate) fn parse<T: Value>(text: &str) -> Result<T, String> {
    T::read(&text.into(), None).map_err(|problem| problem.message)
}

/// A section's name or a kind, in its standard spelling.
pub(super) fn kind(word: &str) -> Result<&'static str, String> {
    match daemon::registry().kind(word) {
        Some((_, kind)) => Ok(kind.name),
        None => {
            daemon::registry().section(word).map(Section::key).map_err(|problem| problem.message)
        }
    }
}

fn flag(key: &'static Key) -> Arg {
    let normalise = |text: &str| {
        let cwd: Option<PathBuf> = std::env::current_dir().ok();
        (key.normalise)(&text.into(), cwd.as_deref()).map_err(|Problem { message, .. }| message)
    };
    let mut flag = Arg::new(key.name)
        .long(key.name.replace('_', "-"))
        .help(key.help.trim())
        .value_name(key.placeholder)
        .value_parser(normalise)
        .group(KEYS);
    if key.name.contains('_') {
        flag = flag.alias(key.name);
    }
    if key.placeholder == bool::PLACEHOLDER {
        flag = flag.num_args(0..=1).default_missing_value("true");
    }
    flag
}

/// `--kind`, and each key that some kind has. The daemon refuses those that the kind at hand lacks.
fn family_flags(family: &SectionKinds) -> Vec<Arg> {
    if family.choices().next().is_none() {
        return family.kinds.iter().flat_map(|kind| flags((kind.keys)())).collect();
    }
    let kinds = clap::builder::PossibleValuesParser::new(family.choices().map(|kind| kind.name));
    let kind = Arg::new("kind").long("kind").value_name("KIND").help("The resource's kind");
    let kinds = clap::builder::TypedValueParser::map(kinds, Json::from);
    let mut flags = vec![kind.value_parser(kinds).ignore_case(true).group(KEYS)];
    for key in family.choices().flat_map(|kind| (kind.keys)()) {
        if flags.iter().any(|flag| flag.get_id() == key.name) {
            continue;
        }
        let help: Vec<_> = (family.choices())
            .filter_map(|kind| Some((kind, (kind.keys)().iter().find(|own| own.name == key.name)?)))
            .map(|(kind, own)| format!("{}:{}", kind.name, own.help))
            .collect();
        flags.push(flag(key).help(help.join("\n")));
    }
    flags
}

fn flags(keys: &'static [Key]) -> Vec<Arg> {
    keys.iter().map(flag).collect()
}

fn subcommand(name: &'static str, about: &'static str, flags: Vec<Arg>) -> Command {
    let capitalised = name[..1].to_ascii_uppercase() + &name[1..];
    Command::new(name)
        .about(about)
        .aliases([name.to_ascii_uppercase(), capitalised])
        .group(clap::ArgGroup::new(KEYS).multiple(true))
        .args(flags)
}

fn named(command: Command) -> Command {
    command.arg(
        Arg::new("NAME").required(true).value_parser(parse::<Name>).help("The resource's name"),
    )
}

fn with_unset(command: Command) -> Command {
    let unset = Arg::new("unset").long("unset").value_name("KEY").action(ArgAction::Append);
    command.arg(unset.help("Take a key back to its default"))
}

impl<const SET: bool> Subcommand for Edit<SET> {
    fn augment_subcommands(command: Command) -> Command {
        let registry = daemon::registry();
        let families = registry.entries().iter();
        let whole = (families.clone())
            .map(|f| named(subcommand(f.section.key(), f.section.about(), family_flags(f))));
        let by_kind = families.flat_map(|family| {
            family.choices().map(move |kind| {
                // `set` can also change the kind.
                let flags = if SET { family_flags(family) } else { flags((kind.keys)()) };
                named(subcommand(kind.name, kind.about, flags))
            })
        });
        if SET {
            let daemon = subcommand(DAEMON, "The cores and how they poll", flags(Settings::keys()));
            command.subcommands(whole.chain([daemon]).chain(by_kind).map(with_unset))
        } else {
            command.subcommands(whole.chain(by_kind))
        }
    }

    fn augment_subcommands_for_update(command: Command) -> Command {
        Self::augment_subcommands(command)
    }

    fn has_subcommand(name: &str) -> bool {
        Self::augment_subcommands(Command::default()).find_subcommand(name).is_some()
    }
}

impl<const SET: bool> FromArgMatches for Edit<SET> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let (mut kind, matches) =
            matches.subcommand().ok_or_else(|| clap::Error::new(ErrorKind::MissingSubcommand))?;
        let mut keys = Table::new();
        if let Some((section, _)) = daemon::registry().kind(kind).filter(|_| !SET) {
            keys.insert("kind".to_owned(), kind.into());
            kind = section.key();
        }
        let unset = matches.try_get_many::<String>("unset").ok().flatten().into_iter().flatten();
        keys.extend(unset.map(|key| (key.replace('-', "_"), Json::Null)));
        for key in matches.get_many::<clap::Id>(KEYS).into_iter().flatten() {
            keys.extend(
                matches.get_one(key.as_str()).cloned().map(|value| (key.to_string(), value)),
            );
        }
        let name = matches.try_get_one::<Name>("NAME").ok().flatten().map_or("", Name::as_str);
        Ok(Self { kind: kind.to_owned(), name: name.to_owned(), keys })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|edit| *self = edit)
    }
}
