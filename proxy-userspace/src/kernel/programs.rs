//! Loads the embedded object over the pinned maps, and its programs as they are needed.

use std::fs;

use anyhow::{Context as _, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    programs::{Program, SchedClassifier, Xdp},
};
use aya_log::EbpfLogger;
use tokio::io::{Interest, unix::AsyncFd};
use tracing::{Level, warn};

use super::{
    maps::{self, Maps},
    pins::{self, Lock},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/datapath.o"));

pub const INGRESS: &str = "sluice_in";
pub const EGRESS: &str = "sluice_out";
pub const INGRESS_L3: &str = "sluice_in_l3";
pub const EGRESS_L3: &str = "sluice_out_l3";
pub const LOOPBACK: &str = "sluice_lo";
const XDP: &str = "sluice_xdp";

pub struct Programs(Ebpf);

impl Programs {
    /// Creates the maps that are not pinned yet, and loads the programs that every node needs.
    /// Nothing is attached or replaced, so a failure leaves the old programs serving.
    pub fn load(_: &Lock, max_flows: u32) -> Result<(Self, Maps)> {
        if maps::pinned_layout()?.is_none() {
            // What a start that did not finish has left may be of any layout.
            for name in Maps::NAMES {
                pins::remove(&pins::maps().join(name))?;
            }
        }
        let log_level = if tracing::enabled!(Level::DEBUG) {
            aya_log::Level::Debug as u8
        } else {
            0
        };
        let tentative = (max_flows / 8).max(1024);
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global(aya_log::LEVEL, &log_level, true)
            .map_max_entries("flows", max_flows)
            .map_max_entries("claims", max_flows * 2)
            .map_max_entries("flows_lru", tentative)
            .map_max_entries("claims_lru", tentative * 2)
            .map_max_entries("affinity", tentative);
        for name in Maps::NAMES {
            loader.map_pin_path(name, pins::maps().join(name));
        }
        let mut programs = Self(loader.load(OBJECT).context("creating the maps")?);
        for name in [INGRESS, EGRESS, LOOPBACK] {
            programs.classifier(name)?;
        }
        maps::seal()?;
        let maps = Maps::open()?;
        if maps.flows.capacity != max_flows {
            warn!(
                "the pinned maps keep their room for {} flows, not {max_flows}",
                maps.flows.capacity
            );
        }
        Ok((programs, maps))
    }

    pub fn classifier(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(self.loaded(name)?.try_into()?)
    }

    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        Ok(self.loaded(XDP)?.try_into()?)
    }

    /// The kernel's IDs of the programs that are loaded.
    pub fn ids(&self) -> Vec<u32> {
        let loaded = self.0.programs().filter_map(|(_, it)| it.info().ok());
        loaded.map(|info| info.id()).collect()
    }

    /// Pins again what has been unpinned, and gives the paths.
    pub fn repin(&self) -> Result<Vec<std::path::PathBuf>> {
        let mut repinned = Vec::new();
        for name in Maps::NAMES {
            let pin = pins::maps().join(name);
            if let Some(map) = self.0.map(name).filter(|_| !pin.exists()) {
                pins::prepare()?;
                map.pin(&pin)?;
                repinned.push(pin);
            }
        }
        Ok(repinned)
    }

    fn loaded(&mut self, name: &str) -> Result<&mut Program> {
        let program = self
            .0
            .program_mut(name)
            .with_context(|| format!("no program {name}"))?;
        if program.fd().is_err() {
            load_and_pin(program, name).with_context(|| format!("loading program {name}"))?;
        }
        Ok(program)
    }

    /// A task that passes the programs' debug events on to the log.
    pub fn debug_events(&mut self) -> Result<impl Future<Output = Result<()>> + use<>> {
        let logger = EbpfLogger::init(&mut self.0)?;
        // SAFETY: The logger owns its ring's descriptor, and never replaces it.
        let registered = unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) };
        let mut logger = registered.map_err(std::io::Error::from)?;
        Ok(async move {
            loop {
                let mut ready = logger.readable_mut().await?;
                ready.get_inner_mut().flush();
                ready.clear_ready();
            }
        })
    }
}

/// Has the verifier check every program, over maps of their own. Nothing on the node changes.
pub fn try_all() -> Result<Vec<(String, Result<()>)>> {
    let mut object = EbpfLoader::new()
        .btf(None)
        .load(OBJECT)
        .context("creating the maps")?;
    let mut outcomes: Vec<_> = (object.programs_mut())
        .map(|(name, program)| (name.to_owned(), load(program)))
        .collect();
    outcomes.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok(outcomes)
}

fn load(program: &mut Program) -> Result<()> {
    match program {
        Program::Xdp(xdp) => Ok(xdp.load()?),
        other => Ok(<&mut SchedClassifier>::try_from(other)?.load()?),
    }
}

fn load_and_pin(program: &mut Program, name: &str) -> Result<()> {
    load(program)?;
    let pin = pins::programs().join(name);
    pins::remove(&pin)?;
    Ok(program.pin(pin)?)
}

/// Names the capabilities that are missing, where the kernel would only say "not permitted".
pub fn check_capabilities() -> Result<()> {
    const SYS_ADMIN: u32 = 21;
    let status = fs::read_to_string("/proc/self/status").context("reading /proc/self/status")?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = u64::from_str_radix(effective.unwrap_or("0").trim(), 16)?;
    let missing: Vec<_> = [
        ("CAP_BPF", 1 << 39 | 1 << SYS_ADMIN),
        ("CAP_NET_ADMIN", 1 << 12),
        ("CAP_PERFMON", 1 << 38 | 1 << SYS_ADMIN),
    ]
    .into_iter()
    .filter_map(|(name, any_of): (_, u64)| (effective & any_of == 0).then_some(name))
    .collect();
    ensure!(missing.is_empty(), "the agent lacks {}", missing.join(", "));
    Ok(())
}
