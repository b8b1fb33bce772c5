//! Which hosts a certificate is for (RFC 6125), and which an authority may sign for (RFC 5280,
//! section 4.2.1.10).

use std::net::IpAddr;

use x509_parser::prelude::{GeneralName, GeneralSubtree, NameConstraints, X509Certificate};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Host {
    /// A host name in lower case, with no final dot. In a certificate it may start with `*.`.
    Name(String),
    /// An IP address of 4 or 16 bytes.
    Address(Vec<u8>),
}

impl Host {
    fn named(name: &str) -> Self {
        Self::Name(name.trim_end_matches('.').to_ascii_lowercase())
    }

    pub(super) fn new(text: &str) -> Self {
        match text.parse() {
            Ok(IpAddr::V4(address)) => Self::Address(address.octets().into()),
            Ok(IpAddr::V6(address)) => Self::Address(address.octets().into()),
            Err(_) => Self::named(text),
        }
    }

    /// A wildcard stands for one label, and has at least two after it.
    pub(super) fn covers(&self, host: &Self) -> bool {
        match (self, host) {
            (Self::Name(pattern), Self::Name(name)) if pattern != name => {
                let domain = pattern.strip_prefix("*.").filter(|domain| domain.contains('.'));
                domain.is_some() && name.split_once('.').map(|it| it.1) == domain
            }
            _ => self == host,
        }
    }

    /// Whether the name lies in a subtree, or `None` if the subtree is of another kind.
    fn is_within(&self, subtree: &GeneralSubtree) -> Option<bool> {
        match (self, &subtree.base) {
            (Self::Name(name), GeneralName::DNSName(base)) => {
                let base = base.to_ascii_lowercase();
                let is_whole = |rest: &str| {
                    rest.is_empty()
                        || rest.ends_with('.')
                        || base.is_empty()
                        || base.starts_with('.')
                };
                Some(name.strip_suffix(&base).is_some_and(is_whole))
            }
            (Self::Address(address), GeneralName::IPAddress(base)) => {
                let (network, mask) = base.split_at(base.len() / 2);
                let mut bytes = address.iter().zip(network).zip(mask);
                Some(network.len() == address.len() && bytes.all(|((a, b), m)| (a ^ b) & m == 0))
            }
            _ => None,
        }
    }
}

/// The host names and addresses among a certificate's alternative names.
pub(super) fn alternative_names(certificate: &X509Certificate) -> Vec<Host> {
    let names = certificate.subject_alternative_name().ok().flatten();
    let host = |name: &GeneralName| match name {
        GeneralName::DNSName(name) => Some(Host::named(name)),
        GeneralName::IPAddress(address) => Some(Host::Address(address.to_vec())),
        _ => None,
    };
    names.iter().flat_map(|names| &names.value.general_names).filter_map(host).collect()
}

/// A certificate's common name, if it has exactly one. It never stands for an address.
pub(super) fn common_name(certificate: &X509Certificate) -> Option<Host> {
    let mut all = certificate.subject().iter_common_name();
    all.next().filter(|_| all.next().is_none())?.as_str().ok().map(Host::named)
}

/// Constraints on distinguished names cannot be checked, and so are never met. Those on mail
/// addresses and the like bear on nothing that a peer is accepted for.
pub(super) fn allows(constraints: &NameConstraints, hosts: &[Host]) -> bool {
    let [permitted, excluded] = [&constraints.permitted_subtrees, &constraints.excluded_subtrees]
        .map(|subtrees| subtrees.as_deref().unwrap_or_default());
    let is_allowed = |host: &Host| {
        let mut verdicts = permitted.iter().filter_map(|it| host.is_within(it)).peekable();
        (verdicts.peek().is_none() || verdicts.any(|is_within| is_within))
            && excluded.iter().all(|it| host.is_within(it) != Some(true))
    };
    let is_on_subjects = |it: &GeneralSubtree| matches!(it.base, GeneralName::DirectoryName(_));
    !permitted.iter().chain(excluded).any(is_on_subjects) && hosts.iter().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_covers_only_its_own_host_and_a_wildcard_one_label() {
        let covers = |pattern, host| Host::named(pattern).covers(&Host::new(host));
        assert!(
            covers("A.example.org", "a.Example.org.") && covers("*.example.org", "a.example.org")
        );
        for (pattern, host) in [
            ("*.example.org", "example.org"),
            ("*.example.org", "a.b.example.org"),
            ("*.org", "example.org"),
            ("a*.example.org", "ab.example.org"),
            ("*", "localhost"),
            ("*.0.2.1", "192.0.2.1"),
            ("example.org", "a.example.org"),
        ] {
            assert!(!covers(pattern, host), "{pattern} {host}");
        }
    }
}
