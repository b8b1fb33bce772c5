//! Topology files: reading them as people save them, and pointing at the line of a problem.

mod encoding;
mod syntax;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use self::encoding::Decoded;
use self::syntax::Offsets;
use super::{Problem, Problems, Topology};
use crate::spdk::{self, Spdk};
use crate::text::printable;

const MAX_FILE_BYTES: u64 = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum FileError {
    #[error("cannot read {0:?}: {1}; check the path and its permissions")]
    Unreadable(PathBuf, io::Error),
    #[error("{0:?} is larger than the limit of 2 MiB; check that it is a topology file")]
    TooLarge(PathBuf),
    #[error("{0:?} is empty, so --prune would delete everything; to mean that, write version = 1")]
    Blank(PathBuf),
    /// A line for each problem.
    #[error("{0}")]
    Mistakes(String),
}

#[derive(Debug)]
pub(crate) struct TopologyFile {
    pub(crate) topology: Topology,
    pub(crate) source: Source,
    /// Whether it has no key at all, comments aside.
    is_blank: bool,
}

impl TopologyFile {
    /// Reads the file at `path`, or standard input if that is `-`.
    pub(crate) fn load(path: &Path) -> Result<Self, FileError> {
        Self::load_with(path, None)
    }

    fn load_with(path: &Path, spdk: Option<&Spdk>) -> Result<Self, FileError> {
        let (bytes, folder) =
            read(path).map_err(|error| FileError::Unreadable(path.to_owned(), error))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(FileError::TooLarge(path.to_owned()));
        }
        Self::parse(path, &bytes, &folder, spdk)
    }

    /// As [`Self::load`], for a file that is to be applied. A blank one is what a failed export
    /// leaves behind, so it is no licence to prune.
    pub(crate) fn load_to_apply(path: &Path, prune: bool) -> Result<Self, FileError> {
        Self::load_to_run(path, prune, None)
    }

    /// The same for a file that, given `spdk`, may also be SPDK's configuration.
    pub(crate) fn load_to_run(
        path: &Path,
        prune: bool,
        spdk: Option<&Spdk>,
    ) -> Result<Self, FileError> {
        let file = Self::load_with(path, spdk)?;
        if prune && file.is_blank {
            return Err(FileError::Blank(path.to_owned()));
        }
        Ok(file)
    }

    fn parse(
        path: &Path,
        bytes: &[u8],
        folder: &Path,
        spdk: Option<&Spdk>,
    ) -> Result<Self, FileError> {
        let (json, source) = Source::parse(path, bytes)?;
        let is_blank = json.as_object().is_some_and(|top| top.values().all(Json::is_null));
        let read = match spdk::file::is_config(&json) {
            true => spdk::file::translate(spdk, &json, folder),
            false => Topology::read(&json, Some(folder)),
        };
        match read {
            Ok(topology) => Ok(Self { topology, source, is_blank }),
            Err(problems) => Err(source.locate(problems)),
        }
    }
}

/// The bytes, and the folder that relative paths start at. For a pipe that is the current one.
fn read(path: &Path) -> io::Result<(Vec<u8>, PathBuf)> {
    let is_stdin = path == Path::new("-") || path == Path::new("/dev/stdin");
    let input: Box<dyn Read> =
        if is_stdin { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    input.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    let folder = path.parent().filter(|_| !is_stdin && path.is_file());
    Ok((bytes, fs::canonicalize(Path::new(".").join(folder.unwrap_or(Path::new(""))))?))
}

/// The text that a topology came from.
#[derive(Debug)]
pub(crate) struct Source {
    name: String,
    file: Decoded,
    offsets: Offsets,
}

impl Source {
    /// The tree of values in `bytes`, not yet read as a topology.
    pub(crate) fn parse(path: &Path, bytes: &[u8]) -> Result<(Json, Self), FileError> {
        let (name, file) = (printable(path.display()), encoding::decode(bytes));
        let source = Self { name, file, offsets: Offsets::default() };
        match syntax::parse(&source.file) {
            Ok((json, offsets)) => Ok((json, Self { offsets, ..source })),
            Err(error) => {
                Err(FileError::Mistakes(source.describe(Some(error.offset), &error.problem)))
            }
        }
    }

    /// The problems as `file:line: ...`, in the order of the file.
    pub(crate) fn locate(&self, problems: Problems) -> FileError {
        let is_cut_short = problems.is_full();
        let mut found: Vec<_> =
            problems.into_iter().map(|problem| (self.offset_of(&problem), problem)).collect();
        found.sort_by_key(|&(offset, _)| offset.unwrap_or(usize::MAX));
        let mut lines: Vec<_> =
            found.iter().map(|(offset, problem)| self.describe(*offset, problem)).collect();
        if is_cut_short {
            lines.push(format!("{}: stopped looking after {} problems", self.name, found.len()));
        }
        FileError::Mistakes(lines.join("\n"))
    }

    /// A problem with a resource that the file does not mention has no line in it.
    fn offset_of(&self, problem: &Problem) -> Option<usize> {
        let place = problem.place.as_slice();
        match place {
            [section, name, ..] if !self.offsets.has(section, name) => None,
            _ => self.offsets.find(place),
        }
    }

    fn describe(&self, offset: Option<usize>, problem: &Problem) -> String {
        let Some(offset) = offset else { return format!("{}: {problem}", self.name) };
        let line = self.file.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        format!("{}:{line}: {problem}", self.name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::topology::examples::{any_topology, seeded, topology};
    use crate::topology::rules;

    fn parse(text: impl AsRef<[u8]>) -> Result<Topology, String> {
        let file = TopologyFile::parse(Path::new("t"), text.as_ref(), Path::new("/vm"), None);
        file.map(|file| file.topology).map_err(|error| error.to_string())
    }

    #[test]
    fn json_with_comments_and_trailing_commas_means_what_toml_does() {
        let json = r#"// one disk
            { "bdev": { "a": { "kind": "Ram", "size": 1e6, "block_size": null, }, }, }"#;
        assert_eq!(parse(json), Ok(topology("bdev.a = { kind = 'ram', size = '1MB' }")));
    }

    #[test]
    fn an_octal_number_keeps_its_digits() {
        let blk =
            |mode| parse(format!("blk.a = {{ bdev = 'a', socket = 's', socket_mode = {mode} }}"));
        assert_eq!(blk("0o660").unwrap(), blk("'0660'").unwrap());
    }

    #[test]
    fn an_unquoted_serial_is_refused_or_kept_as_written() {
        let blk =
            |serial: &str| parse(format!("[blk.a]\nbdev = 'a'\nsocket = 's'\nserial = {serial}"));
        for number in ["1.10", "12e3", "2024_001", "0x10", "123", "true"] {
            assert!(blk(number).unwrap_err().ends_with("put it in quotes"), "{number}");
        }
        for other in ["0o1_7", "+1_0.5", "2024-01-01 10:00:00"] {
            assert_eq!(blk(other).unwrap(), blk(&format!("'{other}'")).unwrap());
        }
    }

    #[test]
    fn a_legacy_encoding_matters_only_outside_comments() {
        assert_eq!(parse(b"# caf\xe9\n"), Ok(Topology::default()));
        assert!(
            parse(b"\npoll = 'caf\xe9'").unwrap_err().starts_with("t:2: \"caf\u{fffd}\" is not")
        );
    }

    #[test]
    fn a_mistake_gets_its_line_its_cause_and_a_remedy() {
        for (text, line, words) in [
            ("[bdev.a]\nkind = 'ram'\nsize = 256M", 3, "put the value in quotes"),
            ("\n[bdev.a]\nkind = 'ram'", 2, "\"size\" is missing; give a size"),
            ("[bdev.a]\nkind = 'nul'", 2, "did you mean \"null\"?"),
            ("\n\n[bdevs.a]", 3, "did you mean \"bdev\"?"),
            ("\n[[bdev]]\nkind = 'ram'", 2, "[bdev.NAME]"),
            ("\n[bdev]\nkind = 'ram'", 2, "[bdev.NAME]"),
            ("```toml\npoll = 'busy'\n```", 1, "Markdown fence"),
            ("poll = “busy”", 1, "curly quotes"),
            ("poll = 'busy'\npoll = 'busy'", 2, "duplicate key"),
            ("\nversion = 2\nfuture = true", 2, "newer"),
            ("{\"poll\": \"busy\",\n\"poll\": \"busy\"}", 2, "duplicate key \"poll\""),
            ("{\"poll\": \"busy\",\n\n\"coers\": [1]}", 3, "did you mean \"cores\"?"),
            ("{\n\"poll\" \"busy\"}", 2, "not valid JSON"),
            ("[bdev.vm1.root]\nkind = 'ram'", 1, "write [bdev.\"vm1.root\"]"),
            ("\n[blk.a.b.c]\nbdev = 'a'", 2, "write [blk.\"a.b.c\"]"),
            ("[bdev.a]\nkind = 'ram'\nsize = '1M'\ncores = [1]", 4, "above the first table"),
            ("[blk.a]\nbdev = 'a'\nsocket = 's'\nmode = '0660'", 4, "use socket_mode"),
            ("[blk.a]\nsocket_mode = 0660", 2, "socket_mode = \"0660\""),
            ("{\"bdev\": {\"a\": {\n\"kind\": null}}}", 2, "in quotes"),
            ("[blk.a]\nsocket = 's'\nbdev = 1.10", 3, "put it in quotes"),
            ("[blk.a]\nbdev = 'a'\nsocket = 1_0", 3, "put it in quotes"),
            ("[{}]", 1, "one JSON object"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.starts_with(&format!("t:{line}: ")) && error.contains(words), "{error}");
            assert_eq!(error.lines().count(), 1, "{error}");
        }
    }

    #[test]
    fn deep_nesting_is_refused_in_every_form() {
        for depth in [20, 100_000] {
            let (open, close) = ("[".repeat(depth), "]".repeat(depth));
            for text in [
                format!("a = {open}{close}"),
                format!("{{\"a\": {open}{close}}}"),
                format!("{}a = 1", "a.".repeat(depth)),
                format!("[{}a]", "a.".repeat(depth)),
            ] {
                assert!(parse(text).unwrap_err().starts_with("t:1: "));
            }
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_printed_topology_reads_back_in_either_syntax(topology in any_topology()) {
            let json = topology.write();
            prop_assert_eq!(parse(toml::to_string(&json).unwrap()), Ok(topology.clone()));
            prop_assert_eq!(parse(json.to_string()), Ok(topology));
        }

        #[test]
        fn a_damaged_file_is_read_or_refused_with_a_line(
            topology in any_topology(),
            as_json: bool,
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let json = topology.write();
            let text = if as_json { format!("{json:#}") } else { toml::to_string(&json).unwrap() };
            let mut bytes = text.into_bytes();
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            match parse(bytes) {
                Ok(topology) => drop(rules::check(&topology)),
                Err(error) => for line in error.lines() {
                    let number = line.split(':').nth(1).unwrap_or_default();
                    prop_assert!(number.parse::<u32>().is_ok() && !line.contains(char::is_control));
                },
            }
        }
    }
}
