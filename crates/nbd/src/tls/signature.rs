//! Checking a signature with the key in a certificate.

use rustls::SignatureScheme;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{AlgorithmIdentifier, SignatureVerificationAlgorithm};
use x509_parser::der_parser::Oid;
use x509_parser::oid_registry::{OID_PKCS1_RSAENCRYPTION, OID_PKCS1_RSASSAPSS};
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo, X509Certificate};

/// RFC 8446, section 4.2.3: the schemes of an RSA key that is only for PSS, which rustls lacks, each
/// with the scheme that makes the same signature from an ordinary RSA key.
pub(super) const PSS_SCHEMES: [(SignatureScheme, SignatureScheme); 3] = [
    (SignatureScheme::Unknown(0x0809), SignatureScheme::RSA_PSS_SHA256),
    (SignatureScheme::Unknown(0x080a), SignatureScheme::RSA_PSS_SHA384),
    (SignatureScheme::Unknown(0x080b), SignatureScheme::RSA_PSS_SHA512),
];

/// The schemes with which TLS 1.3 lets a peer sign its handshake, and that can be checked.
const HANDSHAKE_SCHEMES: [SignatureScheme; 6] = [
    SignatureScheme::ECDSA_NISTP256_SHA256,
    SignatureScheme::ECDSA_NISTP384_SHA384,
    SignatureScheme::ED25519,
    SignatureScheme::RSA_PSS_SHA256,
    SignatureScheme::RSA_PSS_SHA384,
    SignatureScheme::RSA_PSS_SHA512,
];

pub(super) fn is_pss_only(key: &SubjectPublicKeyInfo) -> bool {
    key.algorithm.algorithm == OID_PKCS1_RSASSAPSS
}

/// Parameters are not compared, since tools spell them differently. Each algorithm that the
/// identifier can mean is tried, and all of them are strong.
fn names(algorithm: AlgorithmIdentifier, oid: &Oid) -> bool {
    Oid::from_der(&algorithm).is_ok_and(|(_, named)| named == *oid)
}

fn verifies(
    algorithm: &dyn SignatureVerificationAlgorithm,
    key: &SubjectPublicKeyInfo,
    (message, signature): (&[u8], &[u8]),
) -> bool {
    let kind = if is_pss_only(key) { &OID_PKCS1_RSAENCRYPTION } else { &key.algorithm.algorithm };
    names(algorithm.public_key_alg_id(), kind)
        && algorithm.verify_signature(&key.subject_public_key.data, message, signature).is_ok()
}

pub(super) fn has_signed(
    issuer: &X509Certificate,
    subject: &X509Certificate,
    algorithms: &WebPkiSupportedAlgorithms,
) -> bool {
    let signed = (subject.tbs_certificate.as_ref(), &*subject.signature_value.data);
    algorithms.all.iter().any(|&algorithm| {
        names(algorithm.signature_alg_id(), &subject.tbs_certificate.signature.algorithm)
            && verifies(algorithm, issuer.public_key(), signed)
    })
}

/// `signed` is a message and its signature.
pub(super) fn has_signed_handshake(
    peer: &X509Certificate,
    scheme: SignatureScheme,
    signed: (&[u8], &[u8]),
    algorithms: &WebPkiSupportedAlgorithms,
) -> bool {
    let scheme = PSS_SCHEMES.iter().find(|it| it.0 == scheme).map_or(scheme, |it| it.1);
    // The first of a scheme's algorithms is the one that TLS 1.3 means.
    let meant = algorithms.mapping.iter().find(|it| it.0 == scheme).and_then(|it| it.1.first());
    HANDSHAKE_SCHEMES.contains(&scheme)
        && meant.is_some_and(|&algorithm| verifies(algorithm, peer.public_key(), signed))
}
