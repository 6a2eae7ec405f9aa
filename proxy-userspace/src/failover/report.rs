//! Reports the backends that are passed over, in the log and the metrics.

use std::{collections::BTreeMap, sync::Arc};

use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use proxy_common::{net::L4Addr, service::EndpointStatus};
use tracing::{info, warn};

use crate::model::route::ServicePort;

pub struct Report {
    since: Family<[(&'static str, String); 3], Gauge>,
}

impl Report {
    pub fn register(registry: &mut Registry) -> Self {
        let since = Family::default();
        registry.register(
            "sluice_backend_passed_over_timestamp_seconds",
            "Since when this node has passed over a backend that does not answer",
            since.clone(),
        );
        Self { since }
    }

    /// Takes ports as they were and as they are. Returns the backends that are newly passed over.
    pub fn change(&self, ports: &[[Option<Arc<ServicePort>>; 2]]) -> Vec<L4Addr> {
        let [before, after] = [0, 1].map(|side| {
            let mut passed_over = BTreeMap::new();
            for port in ports.iter().filter_map(|sides| sides[side].as_ref()) {
                let members = port.endpoints.iter().filter(|(_, it)| it.is_passed_over());
                passed_over.extend(members.map(|(backend, it)| ((&*port.name, *backend), *it)));
            }
            passed_over
        });
        for (key @ (port, backend), member) in &before {
            self.since.remove(&labels(port, backend, *member));
            if !after.contains_key(key) {
                info!("backend {backend} of {port:?} is no longer passed over");
            }
        }
        let mut new = Vec::new();
        for (key @ (port, backend), member) in &after {
            let labels = labels(port, backend, *member);
            self.since.get_or_create(&labels).set(member.since.into());
            if !before.contains_key(key) {
                warn!(
                    "passing over backend {backend} of {port:?}: {}",
                    member.passed_over.cause()
                );
                new.push(*backend);
            }
        }
        new
    }
}

fn labels(port: &str, backend: &L4Addr, member: EndpointStatus) -> [(&'static str, String); 3] {
    // The encoder escapes nothing, and a name in a file can be anything.
    let port = port.replace(|it: char| it.is_control() || "\"\\".contains(it), "?");
    [
        ("service_port", port),
        ("backend", backend.addr().to_string()),
        ("cause", member.passed_over.cause().to_owned()),
    ]
}
