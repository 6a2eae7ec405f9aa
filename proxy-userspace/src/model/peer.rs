//! Any Node of the cluster, as far as direct server return needs it: its addresses.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::core::v1;
use serde::Deserialize;

use super::{Metadata, Name, Object, Problems, parse_ip, same_resource_as};

/// Every Node, this one included.
pub type Peers = BTreeMap<Name, Peer>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    /// The InternalIPs, in the Node's order.
    pub ips: Box<[IpAddr]>,
}

impl Peer {
    pub fn new(addresses: &[v1::NodeAddress]) -> Self {
        let internal = addresses.iter().filter(|it| it.type_ == "InternalIP");
        let ips = internal.filter_map(|it| parse_ip(&it.address).ok());
        let is_a_hosts =
            |ip: &IpAddr| !(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast());
        Self {
            ips: ips.filter(is_a_hosts).collect(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct PeerObject {
    metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<v1::NodeAddress>,
}

impl Object for PeerObject {
    type Compact = Peer;

    same_resource_as!(v1::Node, namespaced: false);

    fn compact(self, _: &mut Problems) -> Option<Peer> {
        Some(Peer::new(&self.status.addresses))
    }
}
