//! Sizes as people write them.
//!
//! The arithmetic is exact. Size-parsing crates go through floats, or give `M` and `MB` one
//! meaning, where QEMU's `M` is binary and libvirt's `MB` is decimal.

use std::fmt::{self, Display};

use bdev::{BlockSize, Info};
use serde_json::Value as Json;

use super::spec::Folder;
use super::value::{Value, parsed, text};
use super::{Problem, schema};
use control_api::text::quoted;

/// Unit prefixes, from the first power up.
const PREFIXES: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

/// A file offset is signed.
const MAX_BYTES: u64 = i64::MAX.unsigned_abs();

/// A number of bytes.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Size(pub u64);

impl Size {
    /// Reads a size such as `1.5GiB`.
    pub fn parse(given: &str) -> Result<Self, Problem> {
        let refuse = |cause: &str, remedy: &str| {
            Problem::new(format_args!("the size {} {cause}", quoted(given)), remedy)
        };
        let malformed = || refuse("cannot be read", &format!("give {}", Self::EXPECTED));
        let too_large = || refuse("is too large", "stay below 8192PiB");
        if given.contains(',') {
            return Err(refuse("has a comma", "use a point for fractions, and no other separator"));
        }

        let text = given.trim();
        let digits_end = text.find(|c| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(text.len());
        let (number, unit) = text.split_at(digits_end);
        let number = number.replace('_', "");
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(malformed());
        }
        let unit = unit_bytes(&unit.trim_start().to_ascii_uppercase()).ok_or_else(malformed)?;

        let fraction = fraction.trim_end_matches('0');
        let digits: u128 = format!("0{whole}{fraction}").parse().map_err(|_| too_large())?;
        let scaled = digits.checked_mul(unit).ok_or_else(too_large)?;
        let divisor = fraction.chars().fold(1_u128, |power, _| power.saturating_mul(10));
        if scaled % divisor != 0 {
            return Err(refuse("is not a whole number of bytes", "write it in a smaller unit"));
        }
        let bytes = u64::try_from(scaled / divisor).ok().filter(|&bytes| bytes <= MAX_BYTES);
        bytes.map(Self).ok_or_else(too_large)
    }

    /// The size for a table: with one decimal, in the largest binary unit that it has one of.
    pub fn rounded(self) -> String {
        let units = (1..).map(|power| 1_u64 << (10 * power)).zip(PREFIXES);
        match units.take_while(|&(unit, _)| self.0 >= unit).last() {
            Some((unit, prefix)) if !self.0.is_multiple_of(unit) => {
                format!("{:.1}{prefix}iB", self.0 as f64 / unit as f64)
            }
            _ => self.to_string(),
        }
    }

    /// Checks that the size is a multiple of `block`, and names its neighbours that are.
    pub fn check_aligned(self, block: BlockSize) -> Result<(), Problem> {
        let block = u64::from(block.bytes());
        let below = self.0 - self.0 % block;
        if below == self.0 {
            return Ok(());
        }
        let above = Self(below + block);
        let remedy = if below == 0 {
            format!("a number without a unit is bytes, so add one or use {above}")
        } else if self.0.is_multiple_of(1000) {
            format!("use {} or {above} (MB counts in thousands, M and MiB in 1024s)", Self(below))
        } else {
            format!("use {} or {above}", Self(below))
        };
        let cause = format!("{} bytes is not a multiple of the block size, {block}", self.0);
        Err(Problem::new(cause, remedy))
    }

    /// The shape of a disk that has this as its `size` key.
    pub fn capacity(self, block: BlockSize) -> Result<Info, Problem> {
        self.check_aligned(block)
            .and_then(|()| Info::new(self.0, block).map_err(Problem::from_error))
            .map_err(|problem| problem.under("size"))
    }
}

fn unit_bytes(unit: &str) -> Option<u128> {
    if matches!(unit, "" | "B" | "BYTE" | "BYTES") {
        return Some(1);
    }
    (1..).zip(PREFIXES).find_map(|(power, prefix)| match unit.strip_prefix(prefix)? {
        "" | "I" | "IB" => Some(1024_u128.pow(power)),
        "B" => Some(1000_u128.pow(power)),
        _ => None,
    })
}

/// Exact, in the largest binary unit that divides it.
impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = (1..).map(|power| 1_u64 << (10 * power)).zip(PREFIXES);
        match units.take_while(|&(unit, _)| self.0 >= unit && self.0.is_multiple_of(unit)).last() {
            Some((unit, prefix)) => write!(f, "{}{prefix}iB", self.0 / unit),
            None => write!(f, "{}B", self.0),
        }
    }
}

impl Value for Size {
    const PLACEHOLDER: &'static str = "SIZE";
    const EXPECTED: &'static str = "a size such as \"256MiB\", \"1.5G\" or a number of bytes";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        Self::parse(&text::<Self>(json)?)
    }

    fn write(&self) -> Json {
        self.to_string().into()
    }

    fn schema() -> Json {
        let unit = "([KkMmGgTtPp][Ii]?[Bb]?|[Bb]([Yy][Tt][Ee][Ss]?)?)?";
        schema::either([
            schema::whole(0, MAX_BYTES),
            schema::text(&format!(r"^\s*[0-9._]+\s*{unit}\s*$")),
        ])
    }
}

impl Value for BlockSize {
    const PLACEHOLDER: &'static str = "BYTES";
    const EXPECTED: &'static str = "512 or 4096";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| Self::try_from(u32::try_from(Size::parse(text).ok()?.0).ok()?).ok())
    }

    fn write(&self) -> Json {
        self.bytes().into()
    }

    fn schema() -> Json {
        schema::either([
            serde_json::json!({ "enum": [512, 4096] }),
            schema::text(r"^\s*(512|4096|4|0?\.5)([^0-9].*)?$"),
        ])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::topology::examples::seeded;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("256M", 256 << 20),
            (" 256 MiB ", 256 << 20),
            ("256\u{a0}mi", 256 << 20),
            ("1.5g", 3 << 29),
            (".5K", 512),
            ("1_048_576", 1 << 20),
            ("4096.0", 4096),
            ("512 bytes", 512),
            ("1GB", 1_000_000_000),
            ("9007199254740993", (1 << 53) + 1),
        ] {
            assert_eq!(Size::parse(text), Ok(Size(bytes)), "{text}");
        }
    }

    #[test]
    fn doubtful_sizes_are_refused_with_the_reason() {
        for (text, reason) in [
            ("1,5G", "comma"),
            ("0.1K", "whole number"),
            ("8192P", "too large"),
            (&"9".repeat(99), "too large"),
            ("-1", "cannot be read"),
            ("1.2.3", "cannot be read"),
            ("1 024", "cannot be read"),
            ("G", "cannot be read"),
            ("1Gbit", "cannot be read"),
        ] {
            assert!(Size::parse(text).unwrap_err().message.contains(reason), "{text}");
        }
    }

    #[test]
    fn a_decimal_size_off_the_block_grid_gets_its_neighbours() {
        let problem = Size::parse("1MB").unwrap().check_aligned(BlockSize::B4096).unwrap_err();
        assert!(problem.message.contains("use 976KiB or 980KiB (MB counts in"), "{problem}");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_printed_size_reads_back_exactly(bytes in 0..=MAX_BYTES, shift in 0..63_u32) {
            let size = Size(bytes >> shift << shift);
            prop_assert_eq!(Size::parse(&size.to_string()), Ok(size));
        }
    }
}
