//! The block trace of a guest's first boot. `xtask/bench/trace/record.sh` records it, and describes it.

use std::io::{Seek, Write};
use std::ops::Range;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rig::blk::{Operation, Request};

const FIRST_BOOT: &[u8] = include_bytes!("../../trace/first-boot.xz");
const SECTOR: usize = 512;

/// A guest's requests, and the disk that it sent them to. All lengths are in bytes.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Trace {
    pub(super) disk_len: usize,
    pub(super) image_len: usize,
    /// The parts of the image that are not holes.
    pub(super) data: Vec<Range<usize>>,
    pub(super) requests: Vec<Request>,
}

impl Trace {
    pub(super) fn first_boot() -> Result<Self> {
        let mut packed = tempfile::tempfile()?;
        packed.write_all(FIRST_BOOT)?;
        packed.rewind()?;
        let output =
            Command::new(rig::program("xz")?).arg("--decompress").stdin(packed).output()?;
        ensure!(output.status.success(), "xz: {}", String::from_utf8_lossy(&output.stderr));
        Self::parse(str::from_utf8(&output.stdout)?)
    }

    fn parse(text: &str) -> Result<Self> {
        let mut trace = Self::default();
        for (number, line) in (1..).zip(text.lines()) {
            trace.add(line).with_context(|| format!("line {number} of the trace, {line:?}"))?;
        }
        Ok(trace)
    }

    fn add(&mut self, line: &str) -> Result<()> {
        let (word, numbers) = line.split_once(' ').context("it has no numbers")?;
        let numbers = numbers.split(' ').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
        match (word, &numbers[..]) {
            ("disk", [len]) => self.disk_len = len * SECTOR,
            ("image", [len]) => self.image_len = len * SECTOR,
            ("data", [start, len]) => self.data.push(start * SECTOR..(start + len) * SECTOR),
            (_, &[offset, len, overlap]) => {
                let request = Request::new(operation(word)?, offset * SECTOR, len * SECTOR);
                self.requests.push(Request { overlap, ..request });
            }
            _ => bail!("it has the wrong count of numbers"),
        }
        Ok(())
    }

    /// The bytes in the longest read or write.
    pub(super) fn longest(&self) -> usize {
        let has_data = |it: &&Request| matches!(it.operation, Operation::Read | Operation::Write);
        self.requests.iter().filter(has_data).map(|it| it.len).max().unwrap_or(SECTOR)
    }
}

fn operation(word: &str) -> Result<Operation> {
    Ok(match word {
        "read" => Operation::Read,
        "write" => Operation::Write,
        "zero" => Operation::Zero,
        "trim" => Operation::Discard,
        "flush" => Operation::Flush,
        _ => bail!("{word:?} is no kind of request"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sectors_become_bytes_and_overlaps_are_kept() {
        let trace = Trace::parse("disk 64\nimage 32\ndata 8 16\nwrite 2 4 1\nflush 0 0 0\n");
        let requests = vec![
            Request { operation: Operation::Write, offset: 1024, len: 2048, overlap: 1 },
            Request { overlap: 0, ..Request::FLUSH },
        ];
        let data = std::iter::once(4096..12288).collect();
        assert_eq!(trace.unwrap(), Trace { disk_len: 32768, image_len: 16384, data, requests });
    }

    #[test]
    fn a_bad_line_is_refused_with_its_number() {
        let error = Trace::parse("disk 64\nerase 1 2 3\n").unwrap_err();
        assert!(error.to_string().starts_with("line 2 of the trace"), "{error}");
    }

    #[test]
    fn the_recorded_trace_stays_within_its_disk() {
        let Some(_) = rig::require(rig::program("xz")) else { return };
        let trace = Trace::first_boot().unwrap();
        assert!(!trace.data.is_empty() && trace.data.iter().all(|it| it.end <= trace.image_len));
        assert!(trace.requests.iter().all(|it| it.offset + it.len <= trace.disk_len));
        for kind in [Operation::Read, Operation::Write, Operation::Discard, Operation::Flush] {
            assert!(trace.requests.iter().any(|it| it.operation == kind), "{kind:?}");
        }
    }
}
