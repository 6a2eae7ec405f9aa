//! A pod: a machine behind a veth of its node.

use std::{
    collections::BTreeSet,
    mem,
    ops::Deref,
    sync::{Arc, MutexGuard, PoisonError},
};

use anyhow::Result;

use super::network::BRIDGE;
use crate::{
    Machine, Network, UPLINK,
    address::{Addresses, Subnet},
};

/// On the routed network, every pod's gateway is these addresses, which no device has.
const ROUTED_GATEWAYS: [&str; 2] = ["169.254.1.1", "fe80::1"];
const ROUTED_GATEWAY_MAC: &str = "ee:ee:ee:ee:ee:ee";

/// The kernel removes a dropped pod's link in its own time. [`Pod::remove`] waits for that.
pub struct Pod {
    machine: Machine,
    node: Arc<Machine>,
    network: Network,
    subnet: Subnet,
    link: String,
}

impl Pod {
    pub(super) fn plug(
        machine: Machine,
        node: Arc<Machine>,
        network: Network,
        subnet: Subnet,
        link: String,
    ) -> Result<Self> {
        let pod = Self {
            machine,
            node,
            network,
            subnet,
            link,
        };
        pod.create_link()?;
        Ok(pod)
    }

    /// The node's end of the pod's veth.
    pub fn link(&self) -> &str {
        &self.link
    }

    /// Says whether the bridge may send a frame back to the pod that it came from. It starts on.
    pub fn set_hairpin(&self, on: bool) -> Result<()> {
        let mode = if on { "on" } else { "off" };
        self.node.ip(&format!(
            "link set {} type bridge_slave hairpin {mode}",
            self.link
        ))
    }

    pub fn rename_link(&mut self, name: &str) -> Result<()> {
        self.node.ip(&format!(
            "link set {0} down\nlink set {0} name {name}",
            self.link
        ))?;
        name.clone_into(&mut self.link);
        self.raise_link()?;
        // Losing its carrier cost the pod its neighbours.
        self.ip(&self.gateway_neighbours())
    }

    /// Replaces the veth by a new one with the same name and addresses.
    pub fn recreate_link(&self) -> Result<()> {
        self.delete_link()?;
        self.create_link()
    }

    pub fn remove(self) -> Result<()> {
        self.delete_link()
    }

    fn create_link(&self) -> Result<()> {
        let (link, mtu) = (&self.link, self.network.pod_mtu());
        self.node.abandoned_links().remove(link);
        self.node.ip(&format!(
            "link add {link} mtu {mtu} type veth peer name {UPLINK} mtu {mtu} address {} netns {}",
            self.addresses().mac_text(),
            self.netns(),
        ))?;
        self.ip(&format!("link set {UPLINK} up"))?;
        self.raise_link()?;
        self.ip(&self.addresses_and_routes())
    }

    fn raise_link(&self) -> Result<()> {
        let (link, Addresses { v4, v6 }) = (&self.link, self.addresses());
        self.node.ip(&if self.network.has_bridge() {
            format!(
                "link set {link} master {BRIDGE} up
                 link set {link} type bridge_slave hairpin on"
            )
        } else {
            format!(
                "link set {link} address {ROUTED_GATEWAY_MAC} up
                 route add {v4} dev {link}
                 route add {v6} dev {link}"
            )
        })
    }

    fn addresses_and_routes(&self) -> String {
        if self.network.has_bridge() {
            let addresses = self.subnet.assign(self.addresses(), UPLINK);
            return format!("{addresses}\n{}", self.subnet.default_route());
        }
        let (Addresses { v4, v6 }, [gateway_v4, gateway_v6]) = (self.addresses(), ROUTED_GATEWAYS);
        format!(
            "address add {v4} dev {UPLINK}
             address add {v6} dev {UPLINK} nodad
             route add default via {gateway_v4} dev {UPLINK} onlink
             route add default via {gateway_v6} dev {UPLINK}
             {}",
            self.gateway_neighbours(),
        )
    }

    fn gateway_neighbours(&self) -> String {
        if self.network.has_bridge() {
            return String::new();
        }
        ROUTED_GATEWAYS
            .map(|ip| format!("neighbour replace {ip} lladdr {ROUTED_GATEWAY_MAC} dev {UPLINK}"))
            .join("\n")
    }

    fn delete_link(&self) -> Result<()> {
        self.node.ip(&format!("link delete {}", self.link))
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        self.node.abandoned_links().insert(self.link.clone());
    }
}

impl Machine {
    /// Deletes the links of dropped pods, so that none goes between two looks at this node.
    pub fn unplug_dropped_pods(&self) {
        for link in mem::take(&mut *self.abandoned_links()) {
            // Most have gone already.
            let _ = self.ip(&format!("link delete {link}"));
        }
    }

    fn abandoned_links(&self) -> MutexGuard<'_, BTreeSet<String>> {
        (self.abandoned_links.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

impl Deref for Pod {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}
