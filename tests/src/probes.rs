//! Loads the BPF programs of `proxy-ebpf/lab-probes`.

#[path = "../../proxy-ebpf/lab-probes/tally.rs"]
mod tally;

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader, Pod, include_bytes_aligned,
    maps::{Array, PerCpuArray},
    programs::{Program, SchedClassifier, TcAttachType, Xdp, XdpMode, tc},
};
pub use tally::{Arrival, Load};

use crate::Machine;

// SAFETY: `Load` is `repr(C)` and holds byte arrays alone, so it has no padding or invalid value.
unsafe impl Pod for Load {}

/// One set of probes with its own counters. Dropping it detaches them.
pub struct Probes(Ebpf);

impl Probes {
    pub fn new(load: Load) -> Result<Self> {
        let object = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/lab-probes.o"));
        let mut ebpf = EbpfLoader::new()
            .load(object)
            .context("loading the lab's probes")?;
        Array::try_from(ebpf.map_mut("LOAD").context("no LOAD map")?)?.set(0, load, 0)?;
        Ok(Self(ebpf))
    }

    /// Counts and drops the load at TC ingress of `device`.
    pub fn count_in_tc(&mut self, machine: &Machine, device: &str) -> Result<()> {
        let program: &mut SchedClassifier = self.program("count_tc")?.try_into()?;
        program.load()?;
        machine.enter(|| {
            tc::qdisc_add_clsact(device)?;
            program.attach(device, TcAttachType::Ingress)?;
            Ok(())
        })
    }

    /// Counts and drops the load in native XDP on `device`.
    pub fn count_in_xdp(&mut self, machine: &Machine, device: &str) -> Result<()> {
        self.attach_xdp("count_xdp", machine, device)
    }

    /// Sends every frame that reaches `device` straight back.
    pub fn bounce(&mut self, machine: &Machine, device: &str) -> Result<()> {
        self.attach_xdp("bounce", machine, device)
    }

    /// How many frames have arrived in this form so far.
    pub fn arrivals(&self, form: Arrival) -> Result<u64> {
        let map = self.0.map("ARRIVALS").context("no ARRIVALS map")?;
        Ok(PerCpuArray::<_, u64>::try_from(map)?
            .get(&(form as u32), 0)?
            .iter()
            .sum())
    }

    fn attach_xdp(&mut self, name: &str, machine: &Machine, device: &str) -> Result<()> {
        let program: &mut Xdp = self.program(name)?.try_into()?;
        program.load()?;
        machine.enter(|| Ok(program.attach(device, XdpMode::Driver).map(drop)?))
    }

    fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.0
            .program_mut(name)
            .with_context(|| format!("no {name} program"))
    }
}
