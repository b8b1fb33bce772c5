//! The copying of an export: one thread at a time has the daemon read, while others write and flush.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use control_api::methods::image::{self as api, BeginResult, Piece, ReadParams, ReadResult};
use guest_mem::LendableBuffer;
use parking_lot::Mutex;
use resources::pool::image::runs::Run;

use super::pipeline::{LazyBuffer, Pipeline};
use super::progress::Progress;
use super::{Format, qcow2, through_upgrades};
use crate::Failure;
use crate::remote::Remote;

/// One thread can read, one flush, and two write.
const THREADS: usize = 4;

/// An export that the daemon has begun.
pub(super) struct Download<'a> {
    pub(super) remote: &'a Remote,
    pub(super) begun: &'a BeginResult,
    pub(super) progress: &'a Progress,
    pub(super) file: &'a File,
    /// Words an error in writing the file.
    pub(super) failed: &'a (dyn Fn(io::Error) -> Failure + Sync),
}

/// How far an export is. The disk is read in order, since only a reply tells where to go on.
struct Position<'a> {
    offset: u64,
    copied: u64,
    /// The layout of a qcow2 image. A raw one has each byte where the disk has it.
    layout: Option<qcow2::Writer<'a>>,
}

impl Download<'_> {
    /// Fills the file, and returns the bytes that were not left out as zeros. The last flush is
    /// the caller's.
    pub(super) fn copy(&self, format: Format) -> Result<u64, Failure> {
        let layout = match format {
            Format::Raw => self.file.set_len(self.begun.size).map(|()| None),
            Format::Qcow2 => qcow2::Writer::new(self.file, self.begun.size).map(Some),
        };
        let layout = layout.map_err(self.failed)?;
        let position = Mutex::new(Position { offset: 0, copied: 0, layout });
        Pipeline::run(THREADS, |pipeline, _| self.work(pipeline, &position))?;
        let Position { copied, layout, .. } = position.into_inner();
        layout.map_or(Ok(()), qcow2::Writer::finish).map_err(self.failed)?;
        Ok(copied)
    }

    fn work(&self, pipeline: &Pipeline, position: &Mutex<Position>) -> Result<(), Failure> {
        let mut buffer = LazyBuffer::default();
        loop {
            let mut position = position.lock();
            if position.offset >= self.begun.size || pipeline.has_failed() {
                return Ok(());
            }
            let buffer = buffer.get()?;
            let runs = self.read(&mut position.offset, buffer)?;
            let bytes = runs.iter().map(|run| run.place.len() as u64).sum();
            position.copied += bytes;
            let runs = match &mut position.layout {
                Some(layout) => place(runs, layout).map_err(self.failed)?,
                None => runs,
            };
            drop(position);
            for Run { offset, place } in runs {
                self.file.write_all_at(&buffer[place], offset).map_err(self.failed)?;
            }
            pipeline.flush_if_due(bytes, || self.file.sync_data().map_err(self.failed))?;
        }
    }

    /// Reads the next data from `offset` on, and moves that past it.
    fn read(&self, offset: &mut u64, buffer: &mut LendableBuffer) -> Result<Vec<Run>, Failure> {
        let BeginResult { transfer, size, .. } = self.begun;
        let params = ReadParams { transfer: transfer.clone(), offset: *offset };
        let ReadResult { pieces, next } =
            through_upgrades(|| self.remote.call_with(api::READ, &params, Some(buffer.lend())))?;
        if next <= *offset {
            return Err("the disk has been replaced by a smaller one; export it again".into());
        }
        let mut runs = Vec::new();
        for Piece { offset, shared, .. } in pieces {
            let mut place = shared.filter(|it| buffer.get(it.clone()).is_some()).ok_or(
                "the daemon has not used the shared buffer; upgrade it, or let it open more files",
            )?;
            // The disk may have grown since the export began.
            let rest = usize::try_from(size.saturating_sub(offset)).unwrap_or(usize::MAX);
            place.end = place.start + place.len().min(rest);
            runs.extend(Run { offset, place }.without_zeros(buffer));
        }
        *offset = next;
        self.progress.reach(next.min(*size), *size)?;
        Ok(runs)
    }
}

/// Turns runs of the disk into runs of the image's file.
fn place(runs: Vec<Run>, layout: &mut qcow2::Writer) -> io::Result<Vec<Run>> {
    let mut placed: Vec<Run> = Vec::new();
    for Run { mut offset, mut place } in runs {
        while !place.is_empty() {
            let (at, room) = layout.place(offset)?;
            let len = usize::try_from(room).unwrap_or(usize::MAX).min(place.len());
            match placed.last_mut() {
                Some(last) if last.end() == at && last.place.end == place.start => {
                    last.place.end += len
                }
                _ => placed.push(Run { offset: at, place: place.start..place.start + len }),
            }
            (offset, place.start) = (offset + len as u64, place.start + len);
        }
    }
    Ok(placed)
}
