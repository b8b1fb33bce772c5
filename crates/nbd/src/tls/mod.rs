//! Certificates, and the TLS 1.3 sessions that they start.
//!
//! The same files serve QEMU, nbdkit and libnbd, so certificates are judged as GnuTLS does, and not
//! by the web's stricter rules, which refuse X.509 v1 and a host name in the common name.

mod identity;
mod names;
mod signature;
mod trust;
mod verifier;

use std::fmt::Display;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};
use x509_parser::prelude::{FromDer, X509Certificate};

pub use self::trust::Trust;
use self::verifier::Verifier;
use crate::Error;

/// A client's trusted authorities, and its own certificate.
#[derive(Clone, Debug)]
pub struct ClientTls(Arc<ClientConfig>);

/// How a server proves who it is, and whom it lets in.
#[derive(Clone, Debug)]
pub struct ServerTls(Arc<ServerConfig>);

impl ClientTls {
    /// Accepts the servers that `trust` vouches for. `identity` is a certificate chain and its key,
    /// in PEM.
    pub fn new(trust: Trust, identity: Option<(&[u8], &[u8])>) -> Result<Self, Error> {
        let provider = provider()?;
        let config = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable("TLS 1.3"))?
            .dangerous()
            .with_custom_certificate_verifier(Verifier::new(trust, &provider));
        let config = match identity {
            Some((chain, key)) => {
                config.with_client_cert_resolver(identity::load(chain, key, &provider)?)
            }
            None => config.with_no_client_auth(),
        };
        Ok(Self(Arc::new(config)))
    }

    pub(crate) fn session(&self, host: &str) -> Result<Connection, Error> {
        let name = ServerName::try_from(host.to_owned());
        let name =
            name.map_err(|_| Error::new("TLS cannot check that host name", "use another"))?;
        ClientConnection::new(self.0.clone(), name).map(Into::into).map_err(unusable("TLS"))
    }
}

impl ServerTls {
    /// Takes a certificate chain and its key, in PEM. It lets in only clients that `trust` vouches
    /// for, or anyone if there is none.
    pub fn new(chain: &[u8], key: &[u8], trust: Option<Trust>) -> Result<Self, Error> {
        let provider = provider()?;
        let config = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable("TLS 1.3"))?;
        let config = match trust {
            Some(trust) => config.with_client_cert_verifier(Verifier::new(trust, &provider)),
            None => config.with_no_client_auth(),
        };
        let mut config = config.with_cert_resolver(identity::load(chain, key, &provider)?);
        // Connections are few and long, so each may as well show its certificate.
        config.send_tls13_tickets = 0;
        Ok(Self(Arc::new(config)))
    }

    pub(crate) fn session(&self) -> Result<Connection, Error> {
        ServerConnection::new(self.0.clone()).map(Into::into).map_err(unusable("TLS"))
    }
}

fn unusable<E: Display>(what: &'static str) -> impl Fn(E) -> Error {
    move |error| {
        let remedy = "give X.509 certificates and an unencrypted key, in PEM: RSA of 2048 to 8192 \
                      bits, ECDSA on P-256 or P-384, or Ed25519";
        Error::new(format_args!("cannot use {what}: {error}"), remedy)
    }
}

/// Some editors put this mark at the start of a file.
fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

/// All objects of one type in a file, of which there must be one.
fn from_pem<T: PemObject>(pem: &[u8], what: &'static str) -> Result<Vec<T>, Error> {
    let all: Result<Vec<_>, _> = T::pem_slice_iter(without_bom(pem)).collect();
    all.ok().filter(|all| !all.is_empty()).ok_or("it is not PEM").map_err(unusable(what))
}

fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    X509Certificate::from_der(certificate).ok().map(|(_, parsed)| parsed)
}

/// Graviola panics on a processor that lacks what it needs, so that is looked for first.
fn provider() -> Result<Arc<CryptoProvider>, Error> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        let has_aes = has!("aes") && has!("pclmulqdq");
        if has_aes && has!("avx2") && has!("bmi1") && has!("bmi2") && has!("adx") {
            return Ok(rustls_graviola::default_provider().into());
        }
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::is_aarch64_feature_detected as has;
        if has!("neon") && has!("aes") && has!("pmull") && has!("sha2") {
            return Ok(rustls_graviola::default_provider().into());
        }
    }
    Err(Error::new(
        "TLS needs x86-64 with AES-NI, AVX2 and ADX, or AArch64 with its crypto extensions",
        "on this processor, put a TLS proxy in front of a Unix socket",
    ))
}
