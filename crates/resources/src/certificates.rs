//! A folder of certificates for NBD over TLS, laid out as QEMU, nbdkit and libnbd have theirs.

use std::fs;
use std::path::Path;

use nbd::{ClientTls, ServerTls, Trust};
use zeroize::Zeroizing;

use super::key_file::KeyFile;
use engine::topology::Problem;

const KEY: &str = "tls_certificates";
const AUTHORITY: &str = "ca-cert.pem";
const REVOKED: &str = "ca-crl.pem";
const CLIENT: [&str; 2] = ["client-cert.pem", "client-key.pem"];
const SERVER: [&str; 2] = ["server-cert.pem", "server-key.pem"];

#[derive(Clone, Copy)]
pub(crate) struct Certificates<'a>(pub &'a Path);

impl Certificates<'_> {
    fn preflight(self, names: &[&str]) -> Result<(), Problem> {
        let preflight = |name| KeyFile { key: KEY, path: &self.0.join(name) }.preflight().map(drop);
        names.iter().try_for_each(preflight)
    }

    fn read(self, name: &str) -> Result<Zeroizing<Vec<u8>>, Problem> {
        KeyFile { key: KEY, path: &self.0.join(name) }.read()
    }

    fn has(self, name: &str) -> bool {
        fs::symlink_metadata(self.0.join(name)).is_ok()
    }

    fn check_trust(self) -> Result<(), Problem> {
        self.preflight(if self.has(REVOKED) { &[AUTHORITY, REVOKED] } else { &[AUTHORITY] })
    }

    fn trust(self) -> Result<Trust, Problem> {
        let trust = Trust::new(&self.read(AUTHORITY)?).map_err(unusable)?;
        if self.has(REVOKED) {
            trust.revoking(&self.read(REVOKED)?).map_err(unusable)
        } else {
            Ok(trust)
        }
    }

    /// Either file means that both were meant to be there.
    fn has_client(self) -> bool {
        CLIENT.iter().any(|name| self.has(name))
    }

    /// Says so if others can read the key of `role`, which is "client" or "server".
    pub(crate) fn exposure(self, role: &str) -> Option<Problem> {
        KeyFile { key: KEY, path: &self.0.join(format!("{role}-key.pem")) }.exposure()
    }

    pub(crate) fn check_client(self) -> Result<(), Problem> {
        self.check_trust()?;
        if self.has_client() { self.preflight(&CLIENT) } else { Ok(()) }
    }

    pub(crate) fn client(self) -> Result<ClientTls, Problem> {
        let read_both = || Ok::<_, Problem>((self.read(CLIENT[0])?, self.read(CLIENT[1])?));
        let own = self.has_client().then(read_both).transpose()?;
        let own = own.as_ref().map(|(certificate, key)| (&certificate[..], &key[..]));
        ClientTls::new(self.trust()?, own).map_err(unusable)
    }

    pub(crate) fn check_server(self, verifies: bool) -> Result<(), Problem> {
        self.preflight(&SERVER)?;
        if verifies { self.check_trust() } else { Ok(()) }
    }

    pub(crate) fn server(self, verifies: bool) -> Result<ServerTls, Problem> {
        let trust = verifies.then(|| self.trust()).transpose()?;
        ServerTls::new(&self.read(SERVER[0])?, &self.read(SERVER[1])?, trust).map_err(unusable)
    }
}

fn unusable(error: nbd::Error) -> Problem {
    Problem::from_error(error).under(KEY)
}
