//! Prints the SHA-256 of each 64 KiB of a file, as a deduplicating store would want them. The
//! chunks are independent, so they are hashed side by side, each in a lane of one kernel.
//!
//! ```sh
//! cargo run --release --example hash_chunks -- FILE
//! ```

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};

use mbuf_crypto::{Digest, Hash, batch};

const CHUNK: usize = 64 << 10;

/// Enough to keep the widest kernel's sixteen lanes full.
const BATCH: usize = 32;

fn hash_chunks(mut input: impl Read, mut output: impl Write) -> Result<(), Box<dyn Error>> {
    let (mut data, mut offset) = (Vec::new(), 0);
    let mut digests = [[0; Hash::Sha256.digest_len()]; BATCH];
    while input.by_ref().take((BATCH * CHUNK) as u64).read_to_end(&mut data)? > 0 {
        let pairs = data.chunks(CHUNK).zip(&mut digests);
        let jobs = pairs.map(|(chunk, digest)| Digest::new(Hash::Sha256, chunk, digest));
        batch(jobs.collect::<Result<Vec<_>, _>>()?);

        for (chunk, digest) in data.chunks(CHUNK).zip(&digests) {
            digest.iter().try_for_each(|byte| write!(output, "{byte:02x}"))?;
            writeln!(output, " {offset}")?;
            offset += chunk.len() as u64;
        }
        data.clear();
    }
    Ok(output.flush()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: hash_chunks FILE")?;
    hash_chunks(File::open(path)?, BufWriter::new(io::stdout().lock()))
}

#[test]
fn each_line_is_what_rustcrypto_makes_of_that_chunk() {
    use sha2::Digest;

    let mut data = vec![0; (BATCH + 2) * CHUNK + 100];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let mut printed = Vec::new();
    hash_chunks(&data[..], &mut printed).unwrap();
    let expected = data.chunks(CHUNK).enumerate().map(|(index, chunk)| {
        let hex = sha2::Sha256::digest(chunk).into_iter().map(|byte| format!("{byte:02x}"));
        format!("{} {}\n", hex.collect::<String>(), index * CHUNK)
    });
    assert_eq!(String::from_utf8(printed).unwrap(), expected.collect::<String>());
}
