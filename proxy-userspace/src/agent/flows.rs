//! Starts the parts that look after flows.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use anyhow::Result;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use super::{Parts, on_thread};
use crate::{kernel::maps::Maps, sweeper};

pub struct Keeper {
    maps: Arc<Maps>,
}

impl Keeper {
    pub fn before_attaching(maps: Arc<Maps>, _: &mut Registry) -> Result<Self> {
        Ok(Self { maps })
    }

    /// `synced` changes after the first sync, and after each that wrote something.
    pub fn start(
        self,
        addresses: watch::Receiver<BTreeSet<IpAddr>>,
        _synced: watch::Receiver<()>,
        parts: &mut Parts,
    ) -> Result<()> {
        parts.spawn(on_thread("sweeper", || sweeper::run(self.maps, addresses))?);
        Ok(())
    }
}
