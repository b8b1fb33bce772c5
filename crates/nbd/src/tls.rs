//! Certificates, and the TLS 1.3 sessions that they start.

use std::fmt::Display;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
};

use crate::Error;

/// What a client trusts, and how it proves who it is.
#[derive(Clone, Debug)]
pub struct ClientTls(Arc<ClientConfig>);

/// How a server proves who it is, and whom it lets in.
#[derive(Clone, Debug)]
pub struct ServerTls(Arc<ServerConfig>);

impl ClientTls {
    /// Trusts servers that `authority` has signed for. `identity` is a certificate chain and its
    /// key. All are PEM.
    pub fn new(authority: &[u8], identity: Option<(&[u8], &[u8])>) -> Result<Self, Error> {
        let config = ClientConfig::builder_with_provider(provider()?)
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable("TLS 1.3"))?
            .with_root_certificates(roots(authority)?);
        let config = match identity {
            Some((certificate, secret)) => config
                .with_client_auth_cert(chain(certificate)?, key(secret)?)
                .map_err(unusable("the certificate with that key"))?,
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
    /// Lets in only clients that `authority` has signed for, or anyone if there is none. All are
    /// PEM.
    pub fn new(certificate: &[u8], secret: &[u8], authority: Option<&[u8]>) -> Result<Self, Error> {
        let clients = match authority {
            Some(pem) => {
                WebPkiClientVerifier::builder_with_provider(roots(pem)?.into(), provider()?)
                    .build()
                    .map_err(unusable("the authority's certificate"))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let mut config = ServerConfig::builder_with_provider(provider()?)
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable("TLS 1.3"))?
            .with_client_cert_verifier(clients)
            .with_single_cert(chain(certificate)?, key(secret)?)
            .map_err(unusable("the certificate with that key"))?;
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
        let remedy = "give X.509 v3 certificates and an unencrypted RSA, ECDSA or Ed25519 key, in \
                      PEM";
        Error::new(format_args!("cannot use {what}: {error}"), remedy)
    }
}

fn chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    chain.ok_or("it is not PEM").map_err(unusable("a certificate"))
}

/// The parser's own error could quote the key.
fn key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, Error> {
    PrivateKeyDer::from_pem_slice(pem).map_err(|_| unusable("the key")("it is not PEM"))
}

fn roots(pem: &[u8]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    let added = chain(pem)?.into_iter().try_for_each(|certificate| roots.add(certificate));
    added.map(|()| roots).map_err(unusable("the authority's certificate"))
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
