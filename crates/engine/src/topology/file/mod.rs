//! Topology files: reading them as people save them, and pointing at the line of a problem.

mod syntax;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use self::syntax::Offsets;
use super::{Problem, Problems, Topology};
use control_api::text::printable;

const MAX_FILE_BYTES: u64 = 2 << 20;

/// Why a topology file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// The file cannot be read.
    #[error("cannot read {0:?}: {1}; check the path and its permissions")]
    Unreadable(PathBuf, io::Error),
    /// The file is over the limit.
    #[error("{0:?} is larger than the limit of 2 MiB; check that it is a topology file")]
    TooLarge(PathBuf),
    /// The file is blank, and was to prune.
    #[error("{0:?} is empty, so --prune would delete everything; to mean that, write version = 1")]
    Blank(PathBuf),
    /// A line for each problem.
    #[error("{0}")]
    Mistakes(String),
}

/// A topology, with the text that it came from.
#[derive(Debug)]
pub struct TopologyFile {
    /// What the file declares.
    pub topology: Topology,
    /// The text, for placing later problems in it.
    pub source: Source,
    /// Whether the file has no key at all, comments aside.
    is_blank: bool,
}

impl TopologyFile {
    /// Reads the file at `path`, or standard input if that is `-`. `interpret` makes a topology of
    /// its values, given the folder that relative paths start at: see [`Topology::read`].
    ///
    /// A blank file is what a failed export leaves behind, so it is refused if it is to `prune`.
    pub fn load(
        path: &Path,
        prune: bool,
        interpret: impl FnOnce(&Json, &Path) -> Result<Topology, Problems>,
    ) -> Result<Self, FileError> {
        let (bytes, folder) =
            read(path).map_err(|error| FileError::Unreadable(path.to_owned(), error))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(FileError::TooLarge(path.to_owned()));
        }
        let file = Self::parse(path, &bytes, |json| interpret(json, &folder))?;
        if prune && file.is_blank {
            return Err(FileError::Blank(path.to_owned()));
        }
        Ok(file)
    }

    /// Parses a file that has been read. `path` only names it in errors.
    pub fn parse(
        path: &Path,
        bytes: &[u8],
        interpret: impl FnOnce(&Json) -> Result<Topology, Problems>,
    ) -> Result<Self, FileError> {
        let (json, source) = Source::parse(path, bytes)?;
        let is_blank = json.as_object().is_some_and(|top| top.values().all(Json::is_null));
        match interpret(&json) {
            Ok(topology) => Ok(Self { topology, source, is_blank }),
            Err(problems) => Err(source.locate(problems)),
        }
    }
}

impl Topology {
    /// Reads the text of a topology file, whose relative paths start at the absolute path `folder`.
    pub fn from_text(
        registry: &crate::Registry,
        text: &str,
        folder: &Path,
    ) -> Result<Self, FileError> {
        let read = |json: &Json| Self::read(registry, json, Some(folder));
        Ok(TopologyFile::parse(Path::new("topology"), text.as_bytes(), read)?.topology)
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

/// The keys that lead to the first key or value with a replacement character.
fn find_undecoded(json: &Json) -> Option<Vec<String>> {
    let is_undecoded = |text: &str| text.contains(char::REPLACEMENT_CHARACTER);
    let Some(table) = json.as_object() else {
        return is_undecoded(&json.to_string()).then(Vec::new);
    };
    table.iter().find_map(|(key, value)| {
        let rest = if is_undecoded(key) { Vec::new() } else { find_undecoded(value)? };
        Some([vec![key.clone()], rest].concat())
    })
}

/// The text that a topology came from.
#[derive(Debug)]
pub struct Source {
    name: String,
    text: String,
    offsets: Offsets,
}

impl Source {
    /// The tree of values in `bytes`, not yet read as a topology.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<(Json, Self), FileError> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        let (name, text) = (printable(path.display()), text.into_owned());
        let source = Self { name, text, offsets: Offsets::default() };
        let not_text = |offset| {
            let remedy = "save the file as UTF-8, or as UTF-16 with a byte order mark";
            let problem = Problem::new("this line is not valid text", remedy);
            FileError::Mistakes(source.describe(offset, &problem))
        };
        if let Some(offset) = source.text.find('\0') {
            return Err(not_text(Some(offset)));
        }
        match syntax::parse(&source.text) {
            // Bytes that could not be decoded are harmless only in a comment.
            Ok((json, offsets)) if is_malformed && let Some(place) = find_undecoded(&json) => {
                Err(not_text(offsets.find(&place)))
            }
            Ok((json, offsets)) => Ok((json, Self { offsets, ..source })),
            Err(error) => {
                Err(FileError::Mistakes(source.describe(Some(error.offset), &error.problem)))
            }
        }
    }

    /// The problems as `file:line: ...`, in the order of the file.
    pub fn locate(&self, problems: Problems) -> FileError {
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
        let line = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        format!("{}:{line}: {problem}", self.name)
    }
}
