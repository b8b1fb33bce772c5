//! Certificates from OpenSSL.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{Process, WAIT_TIMEOUT, program};

/// Makes the folder `dir` with an authority, a client and a server for 127.0.0.1, under the names
/// that QEMU, nbdkit and libnbd look for.
pub fn make_certificates(dir: &Path) -> Result<()> {
    const SIGNED: &str = "-CA ca-cert.pem -CAkey ca-key.pem -addext basicConstraints=CA:FALSE";
    std::fs::create_dir(dir)?;
    let server = format!("{SIGNED} -addext subjectAltName=IP:127.0.0.1,DNS:localhost");
    for (name, more) in [("ca", ""), ("client", SIGNED), ("server", &server)] {
        let line = format!(
            "req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name} \
             -keyout {name}-key.pem -out {name}-cert.pem {more}"
        );
        let mut command = Command::new(program("openssl")?);
        command.args(line.split_whitespace()).current_dir(dir);
        Process::stdout_of(command, WAIT_TIMEOUT)?;
    }
    Ok(())
}
