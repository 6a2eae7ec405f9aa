//! Which of the lab's scenarios a guest plays. Each shape costs it a run of the verifier.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};

/// Some shapes and families play only in a long run.
const LONG: &str = "--include-ignored";

const REACH: &[&str] = &[
    "pod_reaches_every_backend",
    "host_reaches_every_backend",
    "outside_reaches_every_backend",
    "bulk_data_arrives_intact",
];

const FLOWS: &[&str] = &[
    "flows_spread_over_backends",
    "emptied_slice_refuses",
    "transfers_find_the_path_mtu",
    "forward_rule_blocks_remote_backend",
    "udp_flow_heals_when_its_backend_goes",
    "established_tcp_drains",
    "one_source_port_serves_three_flows",
    "renamed_and_recreated_links_are_served",
    "v4::repeat_flows_skip_netfilter_on_both_nodes",
    "v4::traffic_outlives_the_agent",
    "v4::reused_flow_outlives_fragments_out_of_order",
];

const PACKETS: &[&str] = &[
    "tc_and_xdp_translate_as_netfilter_did",
    "tc_and_xdp_encapsulate_alike",
];

const HOOKS: &[&str] = &[
    "tc_and_xdp_forward_as_a_router_would",
    "xdp_opens_flows_by_a_next_hop_that_tc_has_found",
    "icmp_errors_options_and_fragments_are_translated",
    "xdp_carries_transit_traffic",
    "commands_show_the_maps_with_no_agent",
    "v4::clsact_serves_and_cleanup_removes_it",
];

#[derive(Clone, Copy)]
pub struct Selection {
    pub shape: &'static str,
    scenarios: &'static [&'static [&'static str]],
}

pub const SELECTIONS: [Selection; 4] = [
    Selection {
        shape: "routed::sluice_policy",
        scenarios: &[REACH, FLOWS],
    },
    Selection {
        shape: "vxlan::sluice_all",
        scenarios: &[REACH],
    },
    Selection {
        shape: "manifests::sluice_policy_xdp",
        scenarios: &[PACKETS],
    },
    Selection {
        shape: "manifests::sluice_all_xdp",
        scenarios: &[HOOKS],
    },
];

impl Selection {
    /// The arguments with which the test binary `scenarios` plays these. It takes one filter only.
    pub fn arguments(self, scenarios: &Path) -> Result<String> {
        let filter = format!("{}::", self.shape);
        let listing = lab::output_of(Command::new(scenarios).args(["--list", LONG, &filter]), "")?;
        let mut others: Vec<_> = listing
            .lines()
            .filter_map(|line| line.strip_suffix(": test"))
            .collect();
        for wanted in self.scenarios.concat() {
            let found = others.extract_if(.., |name| name.ends_with(&format!("::{wanted}")));
            ensure!(found.count() > 0, "{} has no {wanted}", self.shape);
        }
        let selected = [&[&*filter], &others[..]].concat().join(" --skip ");
        Ok(format!("{LONG} {selected}"))
    }
}
