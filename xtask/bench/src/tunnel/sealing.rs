//! The tunnel's own sealing, with AES-128-CBC and HMAC-SHA1: IVs, padding, encryption and tags.

use std::cell::RefCell;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rig::cpu;
use vswitch::tunnel::{Cipher, Esp, SealingBench};

use super::{Bench, FRAME_BYTES, Pair};

const BURST: usize = 64;

/// A turn is the best pass in this time.
const TURN: Duration = Duration::from_millis(8);

pub(super) fn bursts(bench: &Bench) -> Result<Vec<Pair>> {
    let line =
        |ends, digit: &str| format!("{ends} 256 {} {}\n", digit.repeat(32), digit.repeat(40));
    let keys = line("192.0.2.1 192.0.2.2", "1") + &line("192.0.2.2 192.0.2.1", "2");
    cpu::run_on(bench.backend_cpu, || {
        let esp = Esp::new(keys.as_bytes(), Path::new("")).cipher(Cipher::AesCbcHmacSha1);
        let ends = [[192, 0, 2, 1].into(), [192, 0, 2, 2].into()];
        let sealing = RefCell::new(SealingBench::new(&esp, ends, FRAME_BYTES.into())?);
        let mpps = |at_once| {
            let (turn, mut best) = (Instant::now(), Duration::MAX);
            while turn.elapsed() < TURN {
                let pass = Instant::now();
                ensure!(sealing.borrow_mut().run(at_once) == BURST, "sealing failed");
                best = best.min(pass.elapsed());
            }
            Ok(BURST as f64 / best.as_secs_f64() / 1e6)
        };
        bench.schedule.alternate(|| mpps(BURST), || mpps(1))
    })
}
