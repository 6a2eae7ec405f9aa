//! An EndpointSlice.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::discovery::v1;
use proxy_common::{
    net::Protocol,
    service::{EndpointState, EndpointStatus},
};
use serde::Deserialize;

use super::{
    Metadata, Name, Object, Problem, Problems, parse_ip, parse_port, parse_protocol,
    same_resource_as, shared,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: Name,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
    pub trigger: Option<Trigger>,
    /// A weight that is none. The owner of the Service gets an Event.
    pub misannotation: Option<Box<Problem>>,
}

/// The change of a pod or a Service that led to this version of a slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trigger {
    pub at: Timestamp,
    pub is_v4: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    pub protocol: Protocol,
    pub number: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub ip: IpAddr,
    /// Ready, serving and terminating.
    pub conditions: EndpointState,
    pub node: Option<Arc<str>>,
    pub hints: Option<Box<Hints>>,
    /// Its slice's.
    pub weight: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hints {
    pub for_nodes: Vec<Hint>,
    pub for_zones: Vec<Hint>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Hint {
    /// Protobuf cannot tell an empty one from none.
    #[serde(default)]
    pub name: Box<str>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SliceObject {
    metadata: Metadata,
    address_type: String,
    ports: Option<Vec<PortSpec>>,
    endpoints: Option<Vec<EndpointSpec>>,
}

#[derive(Clone, Debug, Deserialize)]
struct PortSpec {
    name: Option<String>,
    protocol: Option<String>,
    port: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EndpointSpec {
    addresses: Vec<String>,
    conditions: v1::EndpointConditions,
    node_name: Option<Box<str>>,
    hints: Option<Box<Hints>>,
}

impl Object for SliceObject {
    type Compact = Slice;

    same_resource_as!(v1::EndpointSlice, namespaced: true);

    fn compact(self, problems: &mut Problems) -> Option<Slice> {
        if self.metadata.labels.headless.is_some() {
            return None;
        }
        let is_v4 = match self.address_type.as_str() {
            "IPv4" => true,
            "IPv6" => false,
            "FQDN" => return None,
            other => problems.check(
                "addressType",
                Err(format!("{other:?} is not IPv4, IPv6 or FQDN")),
            )?,
        };
        let service = self
            .metadata
            .labels
            .service
            .as_ref()
            .filter(|name| !name.is_empty())?;
        let service = Name::new(&self.name().namespace, service);
        let weight = parse_weight(&self.metadata);
        let triggered = self
            .metadata
            .annotations
            .trigger_time
            .and_then(|time| time.parse().ok());
        let ports = self.ports.into_iter().flatten().enumerate();
        let ports = ports
            .filter_map(|(n, port)| port.compact(n, problems))
            .collect();
        let endpoints = self.endpoints.into_iter().flatten().enumerate();
        let each = *weight.as_ref().unwrap_or(&EndpointStatus::DEFAULT_WEIGHT);
        let endpoints = endpoints.filter_map(|(n, it)| it.compact(n, is_v4, each, problems));
        Some(Slice {
            service,
            ports,
            endpoints: endpoints.collect(),
            trigger: triggered.map(|at| Trigger { at, is_v4 }),
            misannotation: weight.err().map(Box::new),
        })
    }
}

fn parse_weight(metadata: &Metadata) -> Result<u16, Problem> {
    let Some(text) = &metadata.annotations.weight else {
        return Ok(EndpointStatus::DEFAULT_WEIGHT);
    };
    text.parse().map_err(|_| {
        // An annotation may be 256 KiB long.
        let (start, slice) = (&text[..text.floor_char_boundary(64)], &metadata.name);
        Problem::new(
            "metadata.annotations.sluice/weight",
            format_args!(
                "{start:?} on EndpointSlice {slice:?} is not a whole number from 0 to 65535, so the default applies"
            ),
        )
    })
}

impl PortSpec {
    fn compact(self, n: usize, problems: &mut Problems) -> Option<Port> {
        let number = parse_port(self.port.filter(|&number| number != 0)?);
        let protocol = parse_protocol(self.protocol.as_deref());
        Some(Port {
            name: self.name.unwrap_or_default(),
            protocol: problems.check(format_args!("ports[{n}].protocol"), protocol)?,
            number: problems.check(format_args!("ports[{n}].port"), number)?,
        })
    }
}

impl EndpointSpec {
    /// Addresses after the first have no meaning.
    fn compact(
        self,
        n: usize,
        is_v4: bool,
        weight: u16,
        problems: &mut Problems,
    ) -> Option<Endpoint> {
        let ip = parse_ip(self.addresses.first()?).and_then(|ip| match ip {
            _ if ip.is_ipv4() != is_v4 => Err(format!("{ip} is not of the slice's addressType")),
            _ if ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() => {
                Err(format!("{ip} cannot be a backend's address"))
            }
            _ => Ok(ip),
        });
        let v1::EndpointConditions {
            ready,
            serving,
            terminating,
        } = self.conditions;
        let mut conditions = EndpointState::empty();
        conditions.set(EndpointState::READY, ready.unwrap_or(true));
        conditions.set(EndpointState::SERVING, serving.unwrap_or(true));
        conditions.set(EndpointState::TERMINATING, terminating.unwrap_or(false));
        Some(Endpoint {
            ip: problems.check(format_args!("endpoints[{n}].addresses[0]"), ip)?,
            conditions,
            node: self.node_name.as_deref().map(shared::text),
            hints: self.hints,
            weight,
        })
    }
}
