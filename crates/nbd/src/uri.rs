//! NBD URIs, as in the NBD project's `doc/uri.md`.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::Error;
use crate::wire::{MAX_STRING, PORT};

const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

const FORMS: &str = "write nbd+unix:///EXPORT?socket=PATH, or nbd://HOST:PORT/EXPORT, or nbds:// \
                     for TLS";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Address {
    Unix(PathBuf),
    Tcp { host: String, port: u16 },
}

/// Where an export is: `nbd://`, `nbds://`, `nbd+unix://` or `nbds+unix://`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uri {
    pub(crate) address: Address,
    pub(crate) export: String,
    is_tls: bool,
    /// The name that the server's certificate must have, if that is not the host's.
    tls_hostname: Option<String>,
}

impl Uri {
    /// The path of the server's Unix socket, if the URI has one.
    pub fn socket(&self) -> Option<&Path> {
        if let Address::Unix(path) = &self.address { Some(path) } else { None }
    }

    /// This URI with another Unix socket.
    #[must_use]
    pub fn with_socket(self, path: PathBuf) -> Self {
        Self { address: Address::Unix(path), ..self }
    }

    /// Whether the URI asks for TLS.
    pub fn is_tls(&self) -> bool {
        self.is_tls
    }

    /// The host that the server's certificate must be for.
    pub(crate) fn tls_hostname(&self) -> &str {
        match (&self.tls_hostname, &self.address) {
            (Some(host), _) | (None, Address::Tcp { host, .. }) => host,
            (None, Address::Unix(_)) => "localhost",
        }
    }
}

fn refuse<T>(cause: impl Display) -> Result<T, Error> {
    Err(Error::new(format_args!("the URI {cause}"), FORMS))
}

fn decode(text: &str) -> Result<String, Error> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) if text.len() > MAX_STRING => refuse("has a part of over 4096 bytes"),
        Ok(text) if !text.contains('\0') => Ok(text.into_owned()),
        _ => refuse("has an escape that is not text"),
    }
}

fn tcp(authority: &str) -> Result<Address, Error> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, port.parse().unwrap_or(0)),
        _ => (authority, PORT),
    };
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) if address.parse::<Ipv6Addr>().is_ok() => address,
        _ if !host.is_empty() && host.chars().all(is_name) => host,
        _ => return refuse("has no host name, IPv4 address or [IPv6 address]"),
    };
    if port == 0 {
        return refuse("has a port that is not from 1 to 65535");
    }
    Ok(Address::Tcp { host: host.to_owned(), port })
}

impl FromStr for Uri {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let (is_tls, is_unix) = match scheme.to_ascii_lowercase().as_str() {
            "nbd" => (false, false),
            "nbds" => (true, false),
            "nbd+unix" => (false, true),
            "nbds+unix" => (true, true),
            _ => return refuse("has none of NBD's schemes"),
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, export) = rest.split_once('/').unwrap_or((rest, ""));
        let (mut socket, mut tls_hostname) = (None, None);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').unwrap_or((pair, "")) {
                ("socket", path) if is_unix && socket.is_none() => socket = Some(decode(path)?),
                ("tls-hostname", host) if is_tls && tls_hostname.is_none() && !host.is_empty() => {
                    tls_hostname = Some(decode(host)?);
                }
                (key, _) => {
                    return refuse(format_args!("cannot have the parameter {:?}", decode(key)?));
                }
            }
        }
        let address = match socket.filter(|path| !path.is_empty()) {
            _ if !is_unix => tcp(authority)?,
            _ if !matches!(authority, "" | "localhost") => {
                return refuse("has a host, though it is for a Unix socket");
            }
            Some(path) => Address::Unix(path.into()),
            None => return refuse("names no socket"),
        };
        Ok(Self { address, export: decode(export)?, is_tls, tls_hostname })
    }
}

impl Display for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.is_tls { "nbds" } else { "nbd" };
        let export = utf8_percent_encode(&self.export, ESCAPED);
        match &self.address {
            Address::Unix(path) => {
                let path = path.to_string_lossy();
                let path = utf8_percent_encode(&path, ESCAPED);
                write!(f, "{scheme}+unix:///{export}?socket={path}")
            }
            Address::Tcp { host, port } if host.contains(':') => {
                write!(f, "{scheme}://[{host}]:{port}/{export}")
            }
            Address::Tcp { host, port } => write!(f, "{scheme}://{host}:{port}/{export}"),
        }?;
        let separator = if self.socket().is_some() { '&' } else { '?' };
        let host = self.tls_hostname.as_ref().map(|host| utf8_percent_encode(host, ESCAPED));
        host.map_or(Ok(()), |host| write!(f, "{separator}tls-hostname={host}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_uri_has_one_spelling_that_reads_back_the_same() {
        for (given, meant) in [
            ("nbd+unix:///?socket=a.sock", "nbd+unix:///?socket=a.sock"),
            ("nbd+unix://?socket=/a b%26c", "nbd+unix:///?socket=/a%20b%26c"),
            ("nbds://h?tls-hostname=a.b", "nbds://h:10809/?tls-hostname=a.b"),
            ("nbds+unix://?tls-hostname=h&socket=s", "nbds+unix:///?socket=s&tls-hostname=h"),
            ("NBD://host", "nbd://host:10809/"),
            ("nbds://[::1]/a%3Fb", "nbds://[::1]:10809/a%3Fb"),
            ("nbd://[::1]:7//disk", "nbd://[::1]:7//disk"),
        ] {
            let uri: Uri = given.parse().unwrap();
            assert_eq!(uri.to_string(), meant);
            assert_eq!(meant.parse(), Ok(uri));
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused() {
        let all = "a.sock http://h nbd:// nbd://h:0 nbd://h:65536 nbd://::1 nbd://u@h nbd://h/%ff \
                   nbd://h?socket=s nbd+unix:/// nbd+unix://s?socket=s nbds://h?tls-psk-file=k";
        for given in all.split(' ') {
            assert!(given.parse::<Uri>().is_err(), "{given}");
        }
    }
}
