//! The working memory for one packet.

use aya_ebpf::{btf_maps::PerCpuArray, helpers::bpf_ktime_get_coarse_ns, macros::btf_map};
use proxy_common::{
    flow::{Flow, Hop},
    net::Tuple,
    node::Settings,
    time::Instant,
};

use crate::{answer::Quote, maps::SETTINGS, parse::Packet, route::Query};

/// It lives in a map, not on the stack, which is too small. The verifier does not follow values
/// through a map either, so the many ways of parsing a packet become one way on from there.
#[btf_map(name = "context")]
static CONTEXT: PerCpuArray<Context, 1> = PerCpuArray::new();

#[repr(C)]
pub struct Context {
    pub packet: Packet,
    /// The key of the packet's flow.
    pub key: Tuple,
    /// The tuple that the packet leaves with.
    pub translated: Tuple,
    /// Where it leaves, if the programs route it.
    pub hop: Hop,
    pub now: Instant,
    /// Read before any other map, so that a check is never stamped with a later epoch than it saw.
    pub settings: Settings,
    /// A flow's record, before it is filed.
    pub draft: Flow,
    pub query: Query,
    pub quote: Quote,
}

impl Context {
    /// Lends out this CPU's context. It holds what the last packet left there.
    #[inline(always)]
    pub fn with<T>(work: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        // SAFETY: TC and XDP programs run with bottom halves off, one at a time on a CPU, and each
        // calls this once. The map starts as zeros, which is a valid `Context`.
        let cx = unsafe { &mut *CONTEXT.get_ptr_mut(0)? };
        // SAFETY: The helper takes no arguments.
        cx.now = Instant::from_nanos(unsafe { bpf_ktime_get_coarse_ns() });
        cx.settings = *SETTINGS.get(0)?;
        work(cx)
    }
}
