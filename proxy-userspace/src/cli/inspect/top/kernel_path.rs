//! Counts on the kernel path, with an nftables table that goes when this process does.

use std::{collections::HashMap, process};

use anyhow::Result;
use proxy_common::{observe::ServiceStats, service::ServiceId};

use crate::{
    bpf::maps::Maps,
    cli::inspect::tracked::Frontends,
    linux::nflog::Log,
    nat::{
        self,
        meter::{Counted, Counts, Meter},
    },
};

/// Reading a set fails if anybody commits anything meanwhile.
const READ_ATTEMPTS: usize = 5;

pub struct KernelPath {
    meter: Meter,
    /// As they were last read.
    counts: Counts,
    log: Option<Log>,
    drops: HashMap<ServiceId, u64>,
}

impl KernelPath {
    pub fn start() -> Result<Self> {
        let log = Log::bind(nat::TOP_LOG_GROUP).inspect_err(|error| {
            eprintln!("Most drops are not counted. Is another `sluice top` running? ({error:#})");
        });
        let name = format!("sluice-top-{}", process::id()).leak();
        Ok(Self {
            meter: Meter::start(name, &[Counted::Packets, Counted::FirstPackets])?,
            counts: HashMap::new(),
            log: log.ok(),
            drops: HashMap::new(),
        })
    }

    /// Takes in the packets that Sluice's table has stopped. Returns whether there were any.
    pub fn note_drops(&mut self, maps: &Maps) -> Result<bool> {
        let stopped = self
            .log
            .as_mut()
            .map(Log::take)
            .transpose()?
            .unwrap_or_default();
        let mut frontends = Frontends::new(maps);
        for (_, tuple) in &stopped {
            *self
                .drops
                .entry(frontends.service_at(tuple.to())?)
                .or_default() += 1;
        }
        Ok(!stopped.is_empty())
    }

    /// Adds what has happened since the last call.
    pub fn add_gains(
        &mut self,
        maps: &Maps,
        gains: &mut HashMap<ServiceId, ServiceStats>,
    ) -> Result<()> {
        self.note_drops(maps)?;
        for (service, drops) in self.drops.drain() {
            gains.entry(service).or_default().drops += drops;
        }
        let counts = (1..READ_ATTEMPTS).fold(self.meter.read(), |read, _| {
            read.or_else(|_| self.meter.read())
        })?;
        let mut frontends = Frontends::new(maps);
        for (key @ (counted, socket), now) in &counts {
            let service = frontends.service_at(*socket)?;
            // Others make DNAT too, as for a hostPort.
            if service == ServiceId::NONE {
                continue;
            }
            let [packets, bytes] = super::gain(self.counts.get(key), now);
            let stats = gains.entry(service).or_default();
            match counted {
                Counted::FirstPackets => stats.flows += packets,
                Counted::Resets => {}
                Counted::Packets => {
                    stats.packets += packets;
                    stats.bytes += bytes;
                }
            }
        }
        self.counts = counts;
        Ok(())
    }
}
