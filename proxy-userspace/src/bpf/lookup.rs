//! Single frontends and backends in the maps, found by the rules that the programs follow.

use anyhow::Result;
use proxy_common::{
    net::L4Addr,
    node::AddressRole,
    service::{BackendKey, EndpointStatus, Frontend, Traits},
};

use crate::bpf::maps::Maps;

/// The roles of an address on which a NodePort answers anyone at all.
pub const HAS_NODE_PORTS: AddressRole = AddressRole::NODE_PORTS.union(AddressRole::HOST_NODE_PORTS);

/// Where a NodePort with this socket's port is filed.
pub fn as_node_port(socket: &L4Addr) -> L4Addr {
    L4Addr::new(socket.address.unspecified(), socket.port, socket.protocol)
}

impl Maps {
    /// One with an address of its own beats a NodePort.
    pub fn frontend(&self, destination: &L4Addr) -> Result<Option<Frontend>> {
        let frontend = self.frontends.get(destination)?;
        if frontend.is_none()
            && let Some(role) = self.addresses.get(&destination.address)?
            && role.intersects(HAS_NODE_PORTS)
        {
            return self.frontends.get(&as_node_port(destination));
        }
        Ok(frontend)
    }

    /// Whether `destination` is a frontend of a Service that has failover.
    pub fn fails_over(&self, destination: &L4Addr) -> Result<bool> {
        let Some(frontend) = self.frontend(destination)? else {
            return Ok(false);
        };
        let service = self.services.get(&frontend.service)?;
        Ok(service.is_some_and(|it| it.traits.contains(Traits::FAILS_OVER)))
    }

    /// Whether `destination` is a frontend whose flows may stay with `backend`.
    pub fn keeps_flow(&self, destination: &L4Addr, backend: &L4Addr) -> Result<bool> {
        Ok(self.status(destination, backend)?.keeps_flows())
    }

    /// That of `backend` behind the frontend `destination`. It is empty if either is unknown.
    pub fn status(&self, destination: &L4Addr, backend: &L4Addr) -> Result<EndpointStatus> {
        let Some(frontend) = self.frontend(destination)? else {
            return Ok(EndpointStatus::default());
        };
        let key = BackendKey::new(frontend.service, backend.address, backend.port);
        Ok(self.endpoints.get(&key)?.unwrap_or_default())
    }
}
