//! Puts a [`Trust`] in the terms of rustls, for either side of a connection.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible,
    SignatureScheme,
};

use super::names::Host;
use super::signature::{PSS_SCHEMES, has_signed_handshake};
use super::{Trust, parse};

#[derive(Debug)]
pub(super) struct Verifier {
    trust: Trust,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(super) fn new(trust: Trust, provider: &CryptoProvider) -> Arc<Self> {
        Arc::new(Self { trust, algorithms: provider.signature_verification_algorithms })
    }
}

/// The methods that the two sides' traits have in common.
macro_rules! handshake_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            peer: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let peer = parse(peer).ok_or(CertificateError::BadEncoding)?;
            let (scheme, signed) = (signed.scheme, (message, signed.signature()));
            match has_signed_handshake(&peer, scheme, signed, &self.algorithms) {
                true => Ok(HandshakeSignatureValid::assertion()),
                false => Err(CertificateError::BadSignature.into()),
            }
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            let more = PSS_SCHEMES.map(|(scheme, _)| scheme);
            self.algorithms.supported_schemes().into_iter().chain(more).collect()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        peer: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let host = Host::new(&name.to_str());
        self.trust.verify((peer, intermediates), Some(host), now, &self.algorithms)?;
        Ok(ServerCertVerified::assertion())
    }

    handshake_methods!();
}

impl ClientCertVerifier for Verifier {
    /// With no hint, a client shows the one certificate that it has, whoever has signed it.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        peer: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.trust.verify((peer, intermediates), None, now, &self.algorithms)?;
        Ok(ClientCertVerified::assertion())
    }

    handshake_methods!();
}
