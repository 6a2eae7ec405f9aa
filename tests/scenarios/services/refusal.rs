//! A Service with no endpoints refuses at once; it never leaves a client waiting.

use anyhow::Result;
use lab::{Lab, Machine, Outcome, Proxy, Scenario, Service, Shape};

use crate::support::survey::{all_reach, survey};

pub fn scenarios() -> Vec<Scenario> {
    /// In iptables mode, kube-proxy leaves the host waiting at an externalIP or LoadBalancer IP.
    fn refuses_everyone(shape: Shape) -> bool {
        shape.proxy != Proxy::IPTABLES
    }
    vec![
        Scenario::new(emptied_slice_refuses).only(refuses_everyone),
        Scenario::new(deleted_slice_refuses).only(refuses_everyone),
    ]
}

fn emptied_slice_refuses(lab: &Lab) -> Result<()> {
    refuses_until_restored(lab, |web| lab.apply(&web.clone().backends(&[])))
}

fn deleted_slice_refuses(lab: &Lab) -> Result<()> {
    refuses_until_restored(lab, |web| lab.delete_object(&web.slice(lab.family)))
}

fn refuses_until_restored(lab: &Lab, remove: impl Fn(&Service) -> Result<()>) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let clients: [&Machine; _] = [&pod, lab.node(0), &lab.outside_client];
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    pod.reaches(web.cluster_ip(), &backend)?;

    remove(&web)?;
    lab.settle()?;
    survey(lab, &clients, &web, |path| {
        path.client
            .dial(path.protocol, path.to)?
            .is(&Outcome::Refused)
    })?;

    let web = lab.publish(web)?;
    all_reach(lab, &clients, &web, &backend)
}
