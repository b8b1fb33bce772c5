//! Finding a chain of signatures from a peer's certificate to an authority (RFC 5280, section 6).

use std::collections::BTreeSet;
use std::fmt;

use rustls::CertificateError as Refusal;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, UnixTime};
use x509_parser::num_bigint::BigUint;
use x509_parser::prelude::{
    CertificateRevocationList, FromDer, ParsedExtension, X509Certificate, X509Extension,
};

use super::names::{Host, allows, alternative_names, common_name};
use super::signature::has_signed;
use super::{from_pem, parse, unusable};
use crate::Error;

/// The most signatures that are checked for one peer, which also bounds a chain's length.
const MAX_SIGNATURES: usize = 32;

/// The authorities whose signatures count, and the certificates that they have revoked.
#[derive(Clone)]
pub struct Trust {
    authorities: Vec<CertificateDer<'static>>,
    /// Each certificate's issuer, in DER, and its serial number.
    revoked: BTreeSet<(Vec<u8>, BigUint)>,
}

impl Trust {
    /// Trusts each of the certificates in a PEM file, whether it is a root or not.
    pub fn new(authorities: &[u8]) -> Result<Self, Error> {
        const WHAT: &str = "the authority's certificate";
        let authorities: Vec<CertificateDer> = from_pem(authorities, WHAT)?;
        if authorities.iter().all(|it| parse(it).is_none()) {
            return Err(unusable(WHAT)("it is not X.509"));
        }
        Ok(Self { authorities, revoked: BTreeSet::new() })
    }

    /// Refuses what the revocation lists in a PEM file name, however old those are.
    pub fn revoking(mut self, lists: &[u8]) -> Result<Self, Error> {
        const WHAT: &str = "the revocation list";
        for list in from_pem::<CertificateRevocationListDer>(lists, WHAT)? {
            let (_, list) = CertificateRevocationList::from_der(&list).map_err(unusable(WHAT))?;
            let serials = list.iter_revoked_certificates().map(|it| it.serial().clone());
            self.revoked.extend(serials.map(|serial| (list.issuer().as_raw().to_vec(), serial)));
        }
        Ok(self)
    }

    /// Judges a server that must be `host`, or with none, a client.
    pub(super) fn verify(
        &self,
        (peer, intermediates): (&CertificateDer, &[CertificateDer]),
        host: Option<Host>,
        now: UnixTime,
        algorithms: &WebPkiSupportedAlgorithms,
    ) -> Result<(), Refusal> {
        let is_trusted = self.authorities.contains(peer);
        let peer = parse(peer).ok_or(Refusal::BadEncoding)?;
        let authorities = self.authorities.iter().filter_map(parse).map(|it| (it, true));
        let others = intermediates.iter().filter_map(parse).map(|it| (it, false));
        let issuers: Vec<_> = authorities.chain(others).collect();
        let hosts = alternative_names(&peer).into_iter().chain(host.clone()).collect();
        let mut search =
            Search { trust: self, issuers: &issuers, hosts, now, algorithms, left: MAX_SIGNATURES };
        search.check(&peer, false)?;
        if !is_trusted {
            search.find_issuer(&peer, 0)?;
        }
        check_purpose(&peer, host.as_ref())
    }
}

/// As in QEMU, a stated purpose binds only if it is critical. A common name counts as a host's only
/// in a certificate that a server may have, and that has no other names.
fn check_purpose(peer: &X509Certificate, host: Option<&Host>) -> Result<(), Refusal> {
    let purposes = peer.extended_key_usage().map_err(|_| Refusal::BadEncoding)?;
    let is_fit = purposes.as_ref().is_none_or(|it| {
        it.value.any || if host.is_some() { it.value.server_auth } else { it.value.client_auth }
    });
    if !is_fit && purposes.is_some_and(|it| it.critical) {
        return Err(Refusal::InvalidPurpose);
    }
    let mut names = alternative_names(peer);
    if names.is_empty() && is_fit {
        names.extend(common_name(peer));
    }
    let is_named = host.is_none_or(|host| names.iter().any(|name| name.covers(host)));
    if is_named { Ok(()) } else { Err(Refusal::NotValidForName) }
}

fn is_understood(extension: &X509Extension) -> bool {
    match extension.parsed_extension() {
        ParsedExtension::BasicConstraints(_)
        | ParsedExtension::KeyUsage(_)
        | ParsedExtension::ExtendedKeyUsage(_)
        | ParsedExtension::SubjectAlternativeName(_)
        | ParsedExtension::NameConstraints(_)
        | ParsedExtension::CertificatePolicies(_)
        | ParsedExtension::CRLDistributionPoints(_) => true,
        _ => !extension.critical,
    }
}

struct Search<'a> {
    trust: &'a Trust,
    /// The candidate issuers, each with whether it is an authority.
    issuers: &'a [(X509Certificate<'a>, bool)],
    /// The names that the peer claims, which every issuer must be allowed to sign for.
    hosts: Vec<Host>,
    now: UnixTime,
    algorithms: &'a WebPkiSupportedAlgorithms,
    left: usize,
}

impl Search<'_> {
    /// Makes the checks that apply to every certificate in a chain.
    fn check(&self, it: &X509Certificate, is_authority: bool) -> Result<(), Refusal> {
        let now = i64::try_from(self.now.as_secs()).unwrap_or(i64::MAX);
        if now < it.validity().not_before.timestamp() {
            Err(Refusal::NotValidYet)
        } else if now > it.validity().not_after.timestamp() {
            Err(Refusal::Expired)
        } else if self.trust.revoked.contains(&(it.issuer().as_raw().to_vec(), it.serial.clone())) {
            Err(Refusal::Revoked)
        } else if it.subject_alternative_name().is_err() {
            Err(Refusal::BadEncoding)
        } else if !is_authority && !it.extensions().iter().all(is_understood) {
            Err(Refusal::UnhandledCriticalExtension)
        } else {
            Ok(())
        }
    }

    /// Whether `issuer` may sign at the head of a chain that has `below` other issuers. An
    /// authority need not say that it is one, as X.509 v1 cannot.
    fn may_sign(&self, issuer: &X509Certificate, is_authority: bool, below: u32) -> Option<bool> {
        let is_issuer = issuer.basic_constraints().ok()?.map_or(is_authority, |it| {
            it.value.ca && it.value.path_len_constraint.is_none_or(|most| below <= most)
        });
        let signs = issuer.key_usage().ok()?.is_none_or(|it| it.value.key_cert_sign());
        let names = issuer.name_constraints().ok()?;
        Some(is_issuer && signs && names.is_none_or(|it| allows(it.value, &self.hosts)))
    }

    fn find_issuer(&mut self, subject: &X509Certificate, below: u32) -> Result<(), Refusal> {
        let mut outcome = Err(Refusal::UnknownIssuer);
        for (issuer, is_authority) in self.issuers {
            let is_named = issuer.subject().as_raw() == subject.issuer().as_raw();
            if outcome.is_ok() || !is_named || issuer.as_raw() == subject.as_raw() {
                continue;
            }
            self.left = self.left.checked_sub(1).ok_or(Refusal::UnknownIssuer)?;
            outcome = if !has_signed(issuer, subject, self.algorithms) {
                Err(Refusal::BadSignature)
            } else if self.may_sign(issuer, *is_authority, below) != Some(true) {
                Err(Refusal::InvalidPurpose)
            } else {
                self.check(issuer, *is_authority).and_then(|()| match is_authority {
                    true => Ok(()),
                    false => self.find_issuer(issuer, below + 1),
                })
            };
        }
        outcome
    }
}

impl fmt::Debug for Trust {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trust").field("revoked", &self.revoked.len()).finish_non_exhaustive()
    }
}
