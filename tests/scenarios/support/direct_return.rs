//! A Service with direct server return.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use lab::{Frontend, Lab, Machine, Service, eventually};
use proxy_common::net::Address;

use super::kernel::entries;

pub fn direct(lab: &Lab, backend: &Machine) -> Service {
    let service = lab.service("web").exposed().backends(&[backend]);
    service.annotated("sluice/forwarding", "dsr")
}

/// Each agent lists the Nodes only once a Service asks for direct return.
pub fn published(lab: &Lab, service: Service) -> Result<(Service, SocketAddr)> {
    let service = lab.publish(service)?;
    for node in lab.nodes.iter().filter(|_| lab.shape.is_sluice()) {
        eventually(&format!("{} knows the Nodes", node.name()), || {
            ensure!(entries::<Address, u8>(node, "nodes")?.len() >= 2 * lab.nodes.len());
            Ok(())
        })?;
    }
    lab.settle()?;
    let to = service.at(Frontend::LoadBalancer);
    Ok((service, to))
}

/// kube-proxy, where it is the reference, masquerades instead.
pub fn sees_client(lab: &Lab, peer: SocketAddr) -> Result<()> {
    let client: &Machine = if lab.shape.is_sluice() {
        &lab.outside_client
    } else {
        lab.node(0)
    };
    ensure!(
        peer.ip() == client.address(lab.family),
        "the backend saw {peer}"
    );
    Ok(())
}
