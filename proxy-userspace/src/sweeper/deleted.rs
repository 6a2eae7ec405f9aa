//! Remembers the UDP frontends that have gone until they are swept. The maps would not tell the
//! next agent that their flows were Sluice's.

use std::net::SocketAddr;

use anyhow::Result;
use proxy_common::net::{L4Addr, Protocol};
use tracing::warn;

use crate::{bpf::records::Records, model::route::RouteChange};

const KIND: &str = "unswept";

/// Must come before the maps lose these frontends.
pub fn note(routes: &[RouteChange]) {
    let records = Records::of(KIND);
    let noted = routes
        .iter()
        .filter(|(frontend, route)| frontend.protocol == Protocol::UDP && route.is_none())
        .try_for_each(|(frontend, _)| records.put(&name(frontend), &frontend.addr().to_string()));
    // This agent's sweeper does without.
    if let Err(error) = noted {
        warn!("{error:#}");
    }
}

pub(super) fn all() -> impl Iterator<Item = L4Addr> {
    let sockets = Records::of(KIND).all().into_values();
    sockets
        .filter_map(|text| text.parse::<SocketAddr>().ok())
        .map(|socket| L4Addr::new(socket.ip().into(), socket.port(), Protocol::UDP))
}

pub(super) fn forget(frontend: &L4Addr) -> Result<()> {
    Records::of(KIND).remove(&name(frontend))
}

fn name(frontend: &L4Addr) -> String {
    frontend.addr().to_string().replace('.', "_")
}
