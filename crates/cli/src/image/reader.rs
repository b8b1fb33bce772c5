//! Reads the disk that an image holds, through its chain of backing files.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;

use bdev::Extent;

use super::qcow2::{self, Place};
use super::source::{Contents, Layer, Source, damaged};
use crate::Failure;

/// One thread's caches for a [`Source`], which any number of readers can share.
pub(super) struct Reader<'a>(Vec<LayerReader<'a>>);

struct LayerReader<'a> {
    layer: &'a Layer,
    cache: qcow2::Cache,
    /// The last extent that was found in the file of plain data, and whether it is allocated.
    file_extent: (Range<u64>, bool),
}

/// The layer that has some bytes, and where it has them.
type Found<'r, 'a> = (&'r mut LayerReader<'a>, Place);

impl<'a> Reader<'a> {
    pub(super) fn new(source: &'a Source) -> Self {
        let reader =
            |layer| LayerReader { layer, cache: <_>::default(), file_extent: (0..0, true) };
        Self(source.layers().iter().map(reader).collect())
    }

    /// Where the byte at `offset` is, unless it is a zero that no layer stores, and
    /// how many of the next `most` bytes follow it.
    fn locate(
        &mut self,
        offset: u64,
        mut most: u64,
    ) -> Result<(Option<Found<'_, 'a>>, u64), Failure> {
        for reader in self.0.iter_mut().take_while(|reader| offset < reader.layer.size) {
            let Layer { path, size, contents } = reader.layer;
            let (place, len) = match contents {
                Contents::Raw(_) => (Place::Plain(offset), most),
                Contents::Qcow2(image) => {
                    image.locate(offset, &mut reader.cache).map_err(damaged(path))?
                }
            };
            most = most.min(len).min(size - offset);
            match place {
                Place::Backing => {}
                Place::Zeros => break,
                _ => return Ok((Some((reader, place)), most)),
            }
        }
        Ok((None, most))
    }

    /// What lies at `offset`. A hole is known to be zeros without reading it.
    pub(super) fn extent(&mut self, offset: u64) -> Result<Extent, Failure> {
        Ok(match self.locate(offset, u64::MAX - offset)? {
            (None, len) => Extent::hole(len),
            (Some((reader, Place::Plain(at))), len) => {
                reader.file_extent(at).map_err(damaged(&reader.layer.path))?.at_most(len)
            }
            (Some(_), len) => Extent::allocated(len),
        })
    }

    /// Reads the disk. Bytes past the disk's end read as zeros, but a file that ends early is an error.
    pub(super) fn read(&mut self, mut offset: u64, mut buffer: &mut [u8]) -> Result<(), Failure> {
        while !buffer.is_empty() {
            let (found, len) = self.locate(offset, buffer.len() as u64)?;
            let (part, rest) = buffer.split_at_mut(len.try_into()?);
            match found {
                Some((reader, place)) => {
                    reader.read(place, offset, part).map_err(damaged(&reader.layer.path))?;
                }
                None => part.fill(0),
            }
            (offset, buffer) = (offset + len, rest);
        }
        Ok(())
    }
}

impl LayerReader<'_> {
    /// What lies at a [`Place::Plain`] in the file that has it.
    fn file_extent(&mut self, at: u64) -> Result<Extent, qcow2::Error> {
        let file = match &self.layer.contents {
            Contents::Raw(file) => file,
            Contents::Qcow2(image) if image.is_sparse() => image.plain_file(),
            // Clusters lie in any order, so asking about each would cost more than it could save.
            Contents::Qcow2(_) => return Ok(Extent::allocated(u64::MAX)),
        };
        if !self.file_extent.0.contains(&at) {
            self.file_extent = find_extent(file, at)?;
        }
        let (range, is_allocated) = &self.file_extent;
        Ok(if *is_allocated {
            Extent::allocated(range.end - at)
        } else {
            Extent::hole(range.end - at)
        })
    }

    /// Reads the disk's bytes from `from` on, which are at `place`.
    fn read(&mut self, place: Place, from: u64, buffer: &mut [u8]) -> Result<(), qcow2::Error> {
        match (&self.layer.contents, place) {
            (Contents::Raw(file), _) => qcow2::read_at(file, buffer, from),
            (Contents::Qcow2(image), _) => image.read(place, from, buffer, &mut self.cache),
        }
    }
}

fn find_extent(mut file: &File, at: u64) -> Result<(Range<u64>, bool), qcow2::Error> {
    let extent = Extent::in_file(file, at, u64::MAX);
    // What a file has lost looks like a last hole, so its length is taken afterwards.
    let range = at..file.seek(SeekFrom::End(0))?.min(at + extent.size());
    if range.is_empty() { Err(qcow2::Error::CutShort) } else { Ok((range, extent.is_allocated())) }
}
