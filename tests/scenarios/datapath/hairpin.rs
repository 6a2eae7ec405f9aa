//! A backend that dials its own Service, on a bridge that may or may not reflect frames.
//!
//! With hairpin mode on, as it is by default, the reachability scenarios cover this.

use anyhow::Result;
use lab::{Lab, Network, Scenario};

use crate::support::survey::all_reach;

pub fn scenarios() -> Vec<Scenario> {
    // Bridge netfilter sends the packet straight back by its port, which takes hairpin mode.
    vec![
        Scenario::new(pod_reaches_itself_with_hairpin_off).only(|shape| {
            shape.is_sluice() && shape.network == Network::Bridge { netfilter: false }
        }),
    ]
}

fn pod_reaches_itself_with_hairpin_off(lab: &Lab) -> Result<()> {
    let pod = lab.add_pod("loner", 0)?;
    pod.set_hairpin(false)?;
    let web = lab.publish(lab.service("web").exposed().backends(&[&pod]))?;

    all_reach(lab, &[&pod], &web, &pod)
}
