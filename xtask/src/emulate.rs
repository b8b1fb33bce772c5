//! Runs mbuf-crypto's tests as older processors would.
//!
//! Natively the tests force every kernel that the processor has. Only an emulator
//! catches a kernel that uses an instruction which it did not check for.

use anyhow::{Context, Result};

use xtask::{cargo, setup};

/// QEMU's models, and the features that the crate must find in each. Features that
/// QEMU cannot emulate are turned off, or it would warn of them in every thread.
const MODELS: [(&str, &str); 6] = [
    ("qemu64", ""),
    ("Nehalem", "Sse41"),
    ("Westmere", "Sse41,AesNi"),
    ("Westmere,+sha-ni", "Sse41,AesNi,ShaNi"),
    ("Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid", "Sse41,AesNi,Avx2"),
    ("max,-vpclmulqdq", "Sse41,AesNi,ShaNi,Avx2,Vaes"),
];

pub(crate) fn older_processors() -> Result<()> {
    let emulator = rig::guest::user_emulator()?;
    for (model, features) in MODELS {
        eprintln!("mbuf-crypto on an emulated {model}");
        // A JSON array of strings is TOML too.
        let runner = serde_json::to_string(&(&emulator, "-cpu", model))?;
        let mut command = cargo::command();
        command.arg("--config").arg(format!("target.'cfg(all())'.runner = {runner}"));
        // The same features as in the native run, so that nothing is built again.
        command.args(["test", "--quiet", "--workspace", "--all-features", "--test", "crypto"]);
        command.env("MBUF_CRYPTO_EMULATED", features);
        setup::run(command).with_context(|| format!("on an emulated {model}"))?;
    }
    Ok(())
}
