//! Where one frontend's new flows go. The reconciler settles that, and the nftables table and the
//! sweeper follow it.

use std::sync::Arc;

use ipnet::IpNet;
use proxy_common::{
    balance::Algorithm,
    net::L4Addr,
    service::{EndpointState, EndpointStatus, Frontend, ServiceName},
};

use super::with_port;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub frontend: Frontend,
    pub port: Arc<ServicePort>,
}

/// A frontend's socket, and its route from now on.
pub type RouteChange = (L4Addr, Option<Route>);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ServicePort {
    /// See [`full_name`].
    pub name: Box<str>,
    /// Sorted.
    pub endpoints: Box<[(L4Addr, EndpointStatus)]>,
    pub source_ranges: Box<[IpNet]>,
    /// In milliseconds, or 0.
    pub affinity: u32,
    pub algorithm: Algorithm,
    pub fails_over: bool,
}

impl ServicePort {
    pub fn member(&self, backend: &L4Addr) -> Option<&EndpointStatus> {
        let place = self.endpoints.binary_search_by_key(backend, |it| it.0);
        Some(&self.endpoints.get(place.ok()?)?.1)
    }

    /// The endpoints whose state has any of these flags.
    pub fn with(&self, any_of: EndpointState) -> impl Iterator<Item = &L4Addr> + Clone {
        let all = self.endpoints.iter();
        all.filter_map(move |(backend, state)| state.intersects(any_of).then_some(backend))
    }
}

/// Such as `default/web:http`.
pub fn full_name(port: &ServiceName) -> String {
    let service = [port.namespace.as_str(), port.name.as_str()].join("/");
    with_port(&service, port.port_name.as_str())
}
