//! Attaches programs so that they outlive the agent, and replaces them with no gap.

use std::{
    mem,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail};
use aya::programs::{
    Link as _, LinkOrder, ProgramError, SchedClassifier, TcAttachType, XdpMode,
    links::{FdLink, PinnedLink},
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle},
};
use nix::{libc, net::if_::if_nametoindex};
use proxy_common::node::Hooks;

use super::{
    placement::{Placement, Xdp},
    qdisc::ingress_qdisc,
};
use crate::kernel::{pins, programs::Programs};

/// Sluice goes first, because another program's `TC_ACT_OK` would end the chain before it. It
/// never ends the chain for a packet that goes on.
const CLSACT_PRIORITY: u16 = 1;
const CLSACT_HANDLE: TcHandle = TcHandle::new(0, 0x51ce);

const TC_HOOKS: [(TcAttachType, &str); 2] = [
    (TcAttachType::Egress, "egress"),
    (TcAttachType::Ingress, "ingress"),
];

pub struct Attacher {
    programs: Programs,
    /// Until the kernel shows that it has none. A `clsact` qdisc keeps the CNI's bandwidth plugin
    /// from adding its own, which TCX does not.
    use_tcx: bool,
}

impl Attacher {
    pub fn new(programs: Programs, prefer_clsact: bool) -> Self {
        Self {
            programs,
            use_tcx: !prefer_clsact,
        }
    }

    /// `before` is what this process has placed there already.
    pub fn place_tc(
        &mut self,
        index: u32,
        device: &str,
        now: Placement,
        before: Option<Placement>,
    ) -> Result<Hooks> {
        // Egress first, so that no flow is translated while its replies would not be.
        let by_hook = |placement: Placement| [placement.egress, placement.ingress];
        for (n, (hook, hook_name)) in TC_HOOKS.into_iter().enumerate() {
            let pin = pin(index, hook_name);
            match by_hook(now)[n] {
                wanted if before.is_some_and(|before| by_hook(before)[n] == wanted) => {}
                Some(program) => self
                    .attach_tc(program, device, hook, &pin)
                    .with_context(|| format!("attaching to {hook_name}"))?,
                None if self.use_tcx && pin.exists() => pins::remove_link(&pin)?,
                None => detach_clsact(device, hook),
            }
        }
        Ok(match (now.ingress.or(now.egress), self.use_tcx) {
            (None, _) => Hooks::empty(),
            (Some(_), true) => Hooks::TCX,
            (Some(_), false) => Hooks::CLSACT,
        })
    }

    fn attach_tc(
        &mut self,
        program: &str,
        device: &str,
        hook: TcAttachType,
        pin: &Path,
    ) -> Result<()> {
        let program = self.programs.classifier(program)?;
        if self.use_tcx {
            let replaced =
                pinned(pin).and_then(|link| program.attach_to_link(link.try_into().ok()?).ok());
            if let Some(id) = replaced {
                return Ok(program.take_link(id).map(drop)?);
            }
            pins::remove_link(pin)?;
            match program.attach_with_options(
                device,
                hook,
                TcAttachOptions::TcxOrder(LinkOrder::first()),
            ) {
                Ok(id) => return keep(program.take_link(id)?.try_into()?, pin),
                Err(error) if errno(&error) == Some(libc::EINVAL) => self.use_tcx = false,
                Err(error) => return Err(error.into()),
            }
        }
        attach_clsact(program, device, hook)
    }

    pub fn place_xdp(&mut self, index: u32, device: &str, xdp: Xdp) -> Result<Hooks> {
        let pin = pin(index, "xdp");
        let placed = match xdp {
            Xdp::NotAsked => return pins::remove_link(&pin).map(|()| Hooks::empty()),
            Xdp::Pointless(reason) => pins::remove_link(&pin).and(Err(anyhow!(reason))),
            Xdp::Wanted => self.attach_xdp(device, &pin),
        };
        placed
            .map(|()| Hooks::XDP)
            .context("no XDP, so it stays on TC")
    }

    fn attach_xdp(&mut self, device: &str, pin: &Path) -> Result<()> {
        let program = self.programs.xdp()?;
        let replaced =
            pinned(pin).and_then(|link| program.attach_to_link(link.try_into().ok()?).ok());
        if let Some(id) = replaced {
            return Ok(program.take_link(id).map(drop)?);
        }
        pins::remove_link(pin)?;
        let id = program
            .attach(device, XdpMode::Driver)
            .map_err(|error| match errno(&error) {
                Some(libc::EOPNOTSUPP) => anyhow!("its driver has no native XDP"),
                Some(libc::EBUSY | libc::EEXIST) => anyhow!("another XDP program is attached"),
                _ => error.into(),
            })?;
        keep(program.take_link(id)?.try_into()?, pin)
    }
}

fn pin(index: u32, hook: &str) -> PathBuf {
    pins::links().join(format!("{index}-{hook}"))
}

/// A link whose device has gone still opens, but takes no new program.
fn pinned(pin: &Path) -> Option<FdLink> {
    PinnedLink::from_pin(pin).ok().map(FdLink::from)
}

fn keep(link: FdLink, pin: &Path) -> Result<()> {
    link.pin(pin)
        .map(drop)
        .with_context(|| format!("pinning {}", pin.display()))
}

fn errno(error: &ProgramError) -> Option<i32> {
    match error {
        ProgramError::SyscallError(call) => call.io_error.raw_os_error(),
        _ => None,
    }
}

fn our_filter(device: &str, hook: TcAttachType) -> std::io::Result<SchedClassifierLink> {
    SchedClassifierLink::attached(device, hook, CLSACT_PRIORITY, CLSACT_HANDLE, None)
}

fn attach_clsact(program: &mut SchedClassifier, device: &str, hook: TcAttachType) -> Result<()> {
    if let Err(error) = tc::qdisc_add_clsact(device) {
        match ingress_qdisc(if_nametoindex(device)?)?.as_deref() {
            Some("clsact") => {}
            // That one would take the egress filter too, and run it on the way in.
            Some(other) => bail!("it has an `{other}` qdisc, which excludes `clsact`"),
            None => return Err(error.into()),
        }
    }
    let id = program
        .attach_to_link(our_filter(device, hook)?)
        .or_else(|_| {
            let options = NlOptions {
                priority: CLSACT_PRIORITY,
                handle: CLSACT_HANDLE,
                classid: None,
            };
            program.attach_with_options(device, hook, TcAttachOptions::Netlink(options))
        })?;
    // Dropping it would detach the filter.
    mem::forget(program.take_link(id)?);
    Ok(())
}

/// Failing means that the filter, or the device, is not there.
fn detach_clsact(device: &str, hook: TcAttachType) {
    if let Ok(filter) = our_filter(device, hook) {
        let _ = filter.detach();
    }
}

/// Removes the filters that no pin holds.
pub fn detach_filters(device: &str) {
    for (hook, _) in TC_HOOKS {
        detach_clsact(device, hook);
    }
}

/// Removes the pins of a device that has gone.
pub fn forget(index: u32) -> Result<()> {
    ["ingress", "egress", "xdp"]
        .into_iter()
        .try_for_each(|hook| pins::remove_link(&pin(index, hook)))
}
