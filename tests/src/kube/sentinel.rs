//! A barrier that works for any proxy.
//!
//! Each watch delivers changes in order. So a proxy that serves the newest version of one Service
//! and its slice has heard of every change that was made before it.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU16, Ordering},
    time::Duration,
};

use anyhow::Result;

use super::store::Store;
use crate::{Family, Machine, Protocol, Service, within};

const POLL: Duration = Duration::from_millis(10);
/// After the API server has been down, a proxy may back off twice before it lists again.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Sentinel {
    service: Service,
    /// Each version has a port of its own.
    port: AtomicU16,
}

impl Sentinel {
    pub fn new(family: Family, backend: &Machine) -> Self {
        let service = Service::new(&format!("lab-sentinel-{family}"), family).backends(&[backend]);
        Self {
            service,
            port: AtomicU16::new(1000),
        }
    }

    /// Publishes a new version.
    pub fn advance(&self, store: &Store) -> Result<()> {
        let port = self.port.fetch_add(1, Ordering::Relaxed) + 1;
        let service = self.service.clone().on_port(port);
        service
            .slices()
            .iter()
            .try_for_each(|slice| store.apply(slice))?;
        store.apply(&service.object())
    }

    /// Waits until the newest version answers `client`.
    pub fn await_from(&self, client: &Machine) -> Result<()> {
        let port = self.port.load(Ordering::Relaxed);
        let frontend = SocketAddr::new(self.service.cluster_ip().ip(), port);
        within(
            PATIENCE,
            &format!("{client} is answered by the sentinel Service, UDP {frontend}"),
            || {
                client
                    .dial_within(POLL, Protocol::Udp, frontend)?
                    .answer()
                    .map(drop)
            },
        )
    }
}
