//! The kernel settings that kube-proxy makes at start, and that nodes have come to rely on.
//!
//! Services work without them, so one that cannot be made is only a warning.

pub mod ipsec;
mod sysctls;

use std::{fs, time::Duration};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use proxy_common::time::{Instant, Timeouts};
use tracing::{debug, warn};

use self::sysctls::{HASH_SIZE, Sysctls};
use crate::linux::conntrack;

const LARGEST_TABLE: u64 = 1 << 20;

/// The `conntrack` block of the configuration. A zero leaves the kernel's value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conntrack {
    pub max_per_core: u64,
    pub min: u64,
    pub tcp_be_liberal: bool,
    pub tcp_established_timeout: Duration,
    pub tcp_close_wait_timeout: Duration,
    pub udp_timeout: Duration,
    pub udp_stream_timeout: Duration,
}

/// Sets conntrack up, and returns the timeouts with which Sluice's flows last as long as its do.
pub fn conntrack(wanted: &Conntrack) -> Timeouts {
    let mut kernel = Sysctls::of_node();
    if kernel.get("max").is_none() {
        load_conntrack();
    }
    let timeouts = tune(&mut kernel, wanted, online_cpus());
    for warning in kernel.warnings {
        warn!("{warning}");
    }
    timeouts
}

/// Whether conntrack passes segments that are outside their connection's window.
pub fn is_liberal() -> bool {
    Sysctls::of_node()
        .get("tcp_be_liberal")
        .is_some_and(|value| value != 0)
}

/// Puts back every value that Sluice has changed, unless someone has changed it since.
pub fn restore() -> Result<()> {
    Sysctls::of_node().restore(|_| true)
}

/// The same, for those that the configuration does not ask for. Layout 2's agent raised some.
pub fn restore_unwanted(wanted: &Conntrack) -> Result<()> {
    Sysctls::of_node().restore(|name| match name {
        "tcp_be_liberal" => !wanted.tcp_be_liberal,
        other => ["tcp_ignore_invalid_rst", "tcp_timeout_unacknowledged"].contains(&other),
    })
}

/// On a new node nothing has loaded the module yet, and the CNI will once it is too late to set
/// it up. Any question over ctnetlink loads it.
fn load_conntrack() {
    if let Err(error) = conntrack::greet() {
        debug!("conntrack is not loaded: {error}");
    }
}

pub fn own_process(oom_score_adj: i32) {
    // Each health-check port takes a descriptor for each address. Go's runtime does the same.
    let limit = Resource::RLIMIT_NOFILE;
    if let Err(error) = getrlimit(limit).and_then(|(_, most)| setrlimit(limit, most, most)) {
        debug!("the limit on open files is not raised: {error}");
    }
    // Lowering it takes CAP_SYS_RESOURCE. Without that, the kubelet's choice stands.
    if let Err(error) = fs::write("/proc/self/oom_score_adj", oom_score_adj.to_string()) {
        debug!("oomScoreAdj is not set: {error}");
    }
}

/// The node's, however few the agent may run on. musl's `sysconf` counts only those.
fn online_cpus() -> u64 {
    aya::util::online_cpus().map_or(1, |cpus| cpus.len() as u64)
}

impl Conntrack {
    fn table_size(&self, cpus: u64) -> Option<u64> {
        let scaled = self.max_per_core.saturating_mul(cpus).min(LARGEST_TABLE);
        (self.max_per_core > 0).then_some(scaled.max(self.min))
    }
}

fn tune(kernel: &mut Sysctls, wanted: &Conntrack, cpus: u64) -> Timeouts {
    // The hash table is the whole machine's. Only who may size the table may size that too.
    if let Some(size) = wanted.table_size(cpus)
        && kernel
            .get("max")
            .is_some_and(|now| (1..size).contains(&now))
        && kernel.set("max", size)
        && kernel.get(HASH_SIZE).is_some_and(|now| now < size / 4)
    {
        kernel.set(HASH_SIZE, size / 4);
    }
    if wanted.tcp_be_liberal {
        kernel.set("tcp_be_liberal", 1);
    }
    let mut timeouts = Timeouts::default();
    for (name, wanted, ours) in [
        (
            "tcp_timeout_established",
            wanted.tcp_established_timeout,
            &mut timeouts.established,
        ),
        (
            "tcp_timeout_close_wait",
            wanted.tcp_close_wait_timeout,
            &mut timeouts.half_closed,
        ),
        ("udp_timeout", wanted.udp_timeout, &mut timeouts.udp),
        (
            "udp_timeout_stream",
            wanted.udp_stream_timeout,
            &mut timeouts.udp_stream,
        ),
    ] {
        let wanted = (!wanted.is_zero()).then(|| wanted.as_secs().max(1));
        if let Some(seconds) = wanted {
            kernel.set(name, seconds);
        }
        if let Some(seconds) = wanted.or_else(|| kernel.get(name)) {
            let millis = u32::try_from(seconds.saturating_mul(1000)).unwrap_or(u32::MAX);
            *ours = millis.min(Instant::LONGEST_SPAN);
        }
    }
    timeouts
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Conntrack = Conntrack {
        max_per_core: 32_768,
        min: 131_072,
        tcp_be_liberal: true,
        tcp_established_timeout: Duration::from_hours(24),
        tcp_close_wait_timeout: Duration::from_hours(24 * 365),
        udp_timeout: Duration::ZERO,
        udp_stream_timeout: Duration::ZERO,
    };

    /// Tunes a kernel made of files, and returns the timeouts, its table's size and its hash size.
    fn tuned(wanted: &Conntrack, max: u64) -> (Timeouts, [Option<u64>; 4]) {
        let values = [
            ("max", max),
            (HASH_SIZE, 1024),
            ("tcp_timeout_established", 432_000),
            ("udp_timeout", 45),
        ];
        let (mut kernel, _root) = Sysctls::of_files(&values);
        let timeouts = tune(&mut kernel, wanted, 8);
        assert_eq!(kernel.warnings, [""; 0]);
        let tuned = values.map(|(name, _)| kernel.get(name));
        kernel.restore(|_| true).unwrap();
        assert_eq!(
            values.map(|(name, _)| (name, kernel.get(name).unwrap())),
            values
        );
        (timeouts, tuned)
    }

    #[test]
    fn the_table_follows_the_cpus_between_its_bounds() {
        let sizes = [1, 8, 512].map(|cpus| USUAL.table_size(cpus));
        assert_eq!(sizes, [131_072, 262_144, 1_048_576].map(Some));
        assert_eq!(
            Conntrack {
                max_per_core: 0,
                ..USUAL
            }
            .table_size(8),
            None
        );
    }

    #[test]
    fn the_table_is_only_ever_raised_and_the_hash_size_only_with_it() {
        assert_eq!(
            tuned(&USUAL, 65_536).1,
            [262_144, 65_536, 86_400, 45].map(Some)
        );
        assert_eq!(
            tuned(&USUAL, 500_000).1,
            [500_000, 1024, 86_400, 45].map(Some)
        );
        assert_eq!(
            tuned(&Conntrack::default(), 9).1,
            [9, 1024, 432_000, 45].map(Some)
        );
    }

    #[test]
    fn flows_last_as_configured_or_else_as_the_kernel_has_it() {
        let expected = Timeouts {
            established: 86_400_000,
            half_closed: Instant::LONGEST_SPAN,
            udp: 45_000,
            ..Timeouts::default()
        };
        assert_eq!(tuned(&USUAL, 1).0, expected);
    }
}
