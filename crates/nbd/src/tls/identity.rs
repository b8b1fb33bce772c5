//! One side's own certificate and key.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, SubjectPublicKeyInfoDer};
use rustls::sign::{CertifiedKey, Signer, SigningKey, SingleCertAndKey};
use rustls::{SignatureAlgorithm, SignatureScheme};
use x509_parser::asn1_rs::{Any, FromDer, Sequence};
use x509_parser::oid_registry::{
    OID_KEY_TYPE_EC_PUBLIC_KEY, OID_PKCS1_RSAENCRYPTION, OID_PKCS1_RSASSAPSS,
};
use x509_parser::prelude::{AlgorithmIdentifier, SubjectPublicKeyInfo};

use super::signature::{PSS_SCHEMES, is_pss_only};
use super::{from_pem, parse, unusable, without_bom};
use crate::Error;

pub(super) fn load(
    chain: &[u8],
    key: &[u8],
    provider: &CryptoProvider,
) -> Result<Arc<SingleCertAndKey>, Error> {
    let chain: Vec<CertificateDer> = from_pem(chain, "a certificate")?;
    let own = chain.first().and_then(parse);
    let own = own.ok_or("it is not X.509").map_err(unusable("a certificate"))?;
    // The parser's own error could quote the key.
    let key = PrivateKeyDer::from_pem_slice(without_bom(key))
        .map_err(|_| unusable("the key")("it is not PEM, or it is encrypted"))?;
    let key = provider.key_provider.load_private_key(unwrap_pkcs8(&key).unwrap_or(key));
    let mut key = key.map_err(|_| unusable("the key")("its type or size is not supported"))?;
    let is_its_key = |public: SubjectPublicKeyInfoDer| {
        SubjectPublicKeyInfo::from_der(&public).is_ok_and(|(_, it)| {
            it.subject_public_key.data == own.public_key().subject_public_key.data
        })
    };
    if !key.public_key().is_some_and(is_its_key) {
        let remedy = "give the key that it was made for, and put it before its authorities' ones";
        return Err(Error::new("the certificate does not go with the key", remedy));
    } else if is_pss_only(own.public_key()) {
        key = Arc::new(PssKey(key));
    }
    Ok(Arc::new(CertifiedKey::new(chain, key).into()))
}

/// The RSA or ECDSA key within PKCS #8 (RFC 5208, section 5). The provider refuses the attributes
/// and the RSA-PSS identifier that certtool may put around it.
fn unwrap_pkcs8(key: &PrivateKeyDer) -> Option<PrivateKeyDer<'static>> {
    let PrivateKeyDer::Pkcs8(key) = key else { return None };
    let (_, fields) = Sequence::from_der(key.secret_pkcs8_der()).ok()?;
    let (rest, _version) = Any::from_der(&fields.content).ok()?;
    let (rest, AlgorithmIdentifier { algorithm, .. }) = AlgorithmIdentifier::from_der(rest).ok()?;
    let (_, inner) = Any::from_der(rest).ok()?;
    if algorithm == OID_PKCS1_RSAENCRYPTION || algorithm == OID_PKCS1_RSASSAPSS {
        Some(PrivateKeyDer::Pkcs1(inner.data.to_vec().into()))
    } else {
        let is_ecdsa = algorithm == OID_KEY_TYPE_EC_PUBLIC_KEY;
        is_ecdsa.then(|| PrivateKeyDer::Sec1(inner.data.to_vec().into()))
    }
}

/// An RSA key whose certificate allows only PSS, so that its signatures go by other names.
#[derive(Debug)]
struct PssKey(Arc<dyn SigningKey>);

#[derive(Debug)]
struct PssSigner(Box<dyn Signer>, SignatureScheme);

impl SigningKey for PssKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let (scheme, same) = PSS_SCHEMES.into_iter().find(|it| offered.contains(&it.0))?;
        Some(Box::new(PssSigner(self.0.choose_scheme(&[same])?, scheme)))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}

impl Signer for PssSigner {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        self.0.sign(message)
    }

    fn scheme(&self) -> SignatureScheme {
        self.1
    }
}
