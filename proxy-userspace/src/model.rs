//! The cluster as Sluice needs it: a compact form of the few API fields that matter.

pub mod cluster;
mod metadata;
pub mod node;
pub mod peer;
pub mod route;
pub mod service;
mod shared;
pub mod silence;
pub mod slice;
pub mod slots;

use std::{
    cmp::Ordering,
    fmt,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use ipnet::IpNet;
use proxy_common::net::Protocol;
use serde::de::DeserializeOwned;

use self::metadata::Metadata;
pub use crate::input::Problem;

/// An API object, decoded only as far as Sluice reads it.
pub trait Object: DeserializeOwned + Send {
    const KIND: &str;
    const GROUP: &str;
    const PLURAL: &str;
    const IS_NAMESPACED: bool;
    type Compact: Clone + Send;

    fn metadata(&self) -> &Metadata;

    /// Returns `None` for an object that is to be ignored. What is wrong goes to `problems`, and
    /// costs as little of the object as it can.
    fn compact(self, problems: &mut Problems) -> Option<Self::Compact>;

    fn name(&self) -> Name {
        let Metadata {
            namespace, name, ..
        } = self.metadata();
        Self::named(namespace.as_deref(), Some(name))
    }

    fn named(namespace: Option<&str>, name: Option<&str>) -> Name {
        let namespace = match namespace {
            _ if !Self::IS_NAMESPACED => "",
            None | Some("") => "default",
            Some(namespace) => namespace,
        };
        Name::new(namespace, name.unwrap_or_default())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: shared::text(namespace),
            name: name.into(),
        }
    }
}

/// Most comparisons are within one namespace, whose text is shared.
impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.namespace, &other.namespace) {
            return self.name.cmp(&other.name);
        }
        (&self.namespace, &self.name).cmp(&(&other.namespace, &other.name))
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Escaped, since a name in a file can be anything.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}/", self.namespace.escape_debug())?;
        }
        self.name.escape_debug().fmt(f)
    }
}

#[derive(Debug, Default)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    pub fn check<T>(&mut self, field: impl fmt::Display, result: Result<T, String>) -> Option<T> {
        result
            .map_err(|cause| self.0.push(Problem::new(field, cause)))
            .ok()
    }

    /// The items of a list that parse.
    pub fn each<T>(
        &mut self,
        field: &str,
        items: &[String],
        parse: fn(&str) -> Result<T, String>,
    ) -> Vec<T> {
        let items = items.iter().enumerate();
        items
            .filter_map(|(n, item)| self.check(format_args!("{field}[{n}]"), parse(item)))
            .collect()
    }
}

pub fn with_port(service: &str, port_name: &str) -> String {
    if port_name.is_empty() {
        service.to_owned()
    } else {
        format!("{service}:{port_name}")
    }
}

/// Kubernetes allows leading zeros in IPv4, and reads them as decimal.
pub fn parse_ip(text: &str) -> Result<IpAddr, String> {
    let padded = || {
        let octet = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
        let octets: Vec<u8> = text.split('.').map(octet).collect::<Option<_>>()?;
        Some(Ipv4Addr::from(<[u8; 4]>::try_from(octets).ok()?).into())
    };
    let ip: Option<IpAddr> = text.parse().ok().or_else(padded);
    ip.map(|ip| ip.to_canonical())
        .ok_or_else(|| format!("{text:?} is not an IP address"))
}

pub fn parse_cidr(text: &str) -> Result<IpNet, String> {
    let parsed = text
        .trim()
        .split_once('/')
        .and_then(|(ip, prefix)| IpNet::new(parse_ip(ip).ok()?, prefix.parse().ok()?).ok());
    parsed
        .map(|net| net.trunc())
        .ok_or_else(|| format!("{text:?} is not a CIDR"))
}

fn parse_port(number: i64) -> Result<u16, String> {
    let port = u16::try_from(number).ok().filter(|&port| port != 0);
    port.ok_or_else(|| format!("{number} is not a port from 1 to 65535"))
}

fn parse_protocol(text: Option<&str>) -> Result<Protocol, String> {
    match text {
        None | Some("TCP") => Ok(Protocol::TCP),
        Some("UDP") => Ok(Protocol::UDP),
        Some("SCTP") => Ok(Protocol::SCTP),
        Some(other) => Err(format!("{other:?} is not TCP, UDP or SCTP")),
    }
}

/// Names are DNS labels, and the maps have room for no more.
fn check_label(text: &str) -> Result<(), String> {
    if text.len() > 63 || text.contains('\0') {
        return Err(format!("{text:?} is not a name of at most 63 bytes"));
    }
    Ok(())
}

/// The parts of [`Object`] that k8s-openapi's full type already states.
macro_rules! same_resource_as {
    ($full:ty, namespaced: $namespaced:literal) => {
        const KIND: &str = <$full as k8s_openapi::Resource>::KIND;
        const GROUP: &str = <$full as k8s_openapi::Resource>::GROUP;
        const PLURAL: &str = <$full as k8s_openapi::Resource>::URL_PATH_SEGMENT;
        const IS_NAMESPACED: bool = $namespaced;

        fn metadata(&self) -> &Metadata {
            &self.metadata
        }
    };
}
use same_resource_as;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn leading_zeros_are_decimal(a: u8, b: u8, c: u8, d: u8, prefix in 0..=32_u8) {
            let (padded, ip) = (format!("{a:03}.{b:02}.{c}.{d:03}"), IpAddr::from([a, b, c, d]));
            prop_assert_eq!(parse_ip(&padded), Ok(ip));
            prop_assert_eq!(parse_cidr(&format!(" {padded}/{prefix} ")), Ok(IpNet::new(ip, prefix)?.trunc()));
        }

        #[test]
        fn what_is_no_address_is_named_in_one_line(text in "[0-9a-f.:/+\n ]{0,12}") {
            match parse_ip(&text) {
                Ok(_) => prop_assert!(!text.contains(['/', '+', '\n', ' '])),
                Err(cause) => prop_assert!(!cause.contains('\n')),
            }
        }
    }
}
