//! `sluice run --manifests`: the same agent, with files in place of an API server.

use std::fs;

use anyhow::{Result, ensure};
use lab::{Lab, Machine, Protocol, Proxy, Scenario, Shape};
use serde_json::json;

use crate::support::survey::all_reach;

pub fn scenarios() -> Vec<Scenario> {
    fn once(shape: Shape) -> bool {
        shape.proxy == Proxy::SLUICE_OFF
    }
    vec![
        Scenario::new(manifests_are_reloaded).on_manifests(),
        Scenario::new(bad_service_is_named_and_skipped)
            .on_manifests()
            .only(once)
            .in_one_family(),
        Scenario::new(bad_file_is_named_and_skipped)
            .on_manifests()
            .only(once)
            .in_one_family(),
    ]
}

fn manifests_are_reloaded(lab: &Lab) -> Result<()> {
    let pod = lab.add_pod("client", 0)?;
    let (old, new) = (lab.add_pod("old", 0)?, lab.add_pod("new", 0)?);
    let clients: [&Machine; _] = [&pod, lab.node(0), &lab.outside_client];

    let web = lab.publish(lab.service("web").exposed().backends(&[&old]))?;
    all_reach(lab, &clients, &web, &old)?;

    let web = lab.publish(web.backends(&[&new]))?;
    all_reach(lab, &clients, &web, &new)?;

    lab.delete_object(&web.object())?;
    lab.settle()?;
    let outcome = pod.glance(Protocol::Tcp, web.cluster_ip())?;
    ensure!(
        outcome.answer().is_err(),
        "the deleted Service still answers"
    );
    Ok(())
}

fn bad_service_is_named_and_skipped(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let mut bad = lab.service("misspelt").object();
    bad["spec"]["clusterIP"] = "10.96.0.999".into();
    bad["spec"]["clusterIPs"] = json!(["10.96.0.999"]);
    lab.apply_object(&bad)?;
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;

    lab.node(0).agent.logs(&["misspelt", "clusterIP"])?;
    client.reaches(web.cluster_ip(), &backend)
}

fn bad_file_is_named_and_skipped(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let file = lab.manifests()?.join("unclosed.yaml");
    fs::write(&file, "kind: Service\nspec: { ports: [\n")?;
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;

    lab.node(0).agent.logs(&["unclosed.yaml"])?;
    client.reaches(web.cluster_ip(), &backend)?;
    Ok(fs::remove_file(file)?)
}
