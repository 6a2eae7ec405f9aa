//! Thousands of Services that nobody dials, made in seconds.
//!
//! The API server makes the first of each kind of object, with all its defaults and managed
//! fields. The others are copies, which go straight into etcd, and which it then serves as its own.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ureq::http::Method;

use super::api_server::ApiServer;
use crate::{Family, address::CLUSTER_IPS, wait::within};

const SERVICES: &str = "/api/v1/namespaces/default/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const ADDRESSES: &str = "/apis/networking.k8s.io/v1/ipaddresses";
/// The host number of the first ClusterIP, beyond those of the lab's other Services.
const FIRST_HOST: u16 = 30_000;
const PATIENCE: Duration = Duration::from_mins(2);

/// Dropping it deletes the Services. There can be one at a time.
#[must_use]
pub struct Filler {
    server: &'static ApiServer,
    family: Family,
    services: u16,
    endpoints: u16,
}

impl ApiServer {
    /// Makes ClusterIP Services `filler-0` and on, each with one TCP port and one slice.
    ///
    /// Make more than 1,000 only while no proxy runs. They then share versions, as Kubernetes'
    /// own objects never do, and a watch that resumes in the middle of a version misses the rest.
    pub fn fill(&'static self, family: Family, services: u16, endpoints: u16) -> Result<Filler> {
        ensure!(
            (1..=35_000).contains(&services),
            "the lab has room for 1 to 35,000 fillers"
        );
        ensure!(endpoints <= 1000, "a slice has at most 1,000 endpoints");
        let filler = Filler {
            server: self,
            family,
            services,
            endpoints,
        };
        filler.create().map(|()| filler)
    }
}

impl Filler {
    fn create(&self) -> Result<()> {
        let server = self.server;
        server.request(Method::POST, SERVICES, &self.first_service().to_string())?;
        server.request(Method::POST, SLICES, &self.first_slice().to_string())?;
        let first = |collection: &str, name: &str| {
            let mut object = server.get(&format!("{collection}/{name}"))?;
            object["metadata"]["resourceVersion"].take();
            object["metadata"]["uid"] = "@uid".into();
            if collection == SLICES {
                object["endpoints"] = "@endpoints".into();
            }
            anyhow::Ok(object.to_string())
        };
        let first_ip = self.cluster_ip(0).to_string();
        // A Service that has no IPAddress yet would set a controller to work.
        let firsts = [
            first(ADDRESSES, &first_ip)?,
            first(SLICES, "filler-0")?,
            first(SERVICES, "filler-0")?,
        ];
        for (kind, first) in firsts.iter().enumerate() {
            server.etcd.put_all(
                (1..self.services).map(|n| {
                    let mut copy = first
                        .replace("filler-0", &format!("filler-{n}"))
                        .replace(&first_ip, &self.cluster_ip(n).to_string())
                        .replace("@uid", &format!("00000000-0000-4000-800{kind}-{n:012}"));
                    if copy.contains("@endpoints") {
                        copy = copy.replace(r#""@endpoints""#, &self.endpoints_of(n));
                    }
                    (self.keys(n)[kind].clone(), copy)
                }),
                self.batch(),
            )?;
        }
        self.await_last(true)
    }

    /// Waits until the server's caches have the last Service and its slice, or have lost them.
    fn await_last(&self, is_there: bool) -> Result<()> {
        within(PATIENCE, "the API server has caught up with etcd", || {
            for collection in [SERVICES, SLICES] {
                let last = format!(
                    "{collection}/filler-{}?resourceVersion=0",
                    self.services - 1
                );
                ensure!(self.server.get(&last).is_ok() == is_there, "not at {last}");
            }
            Ok(())
        })
    }

    fn batch(&self) -> usize {
        if self.services > 1000 { usize::MAX } else { 1 }
    }

    fn keys(&self, n: u16) -> [String; 3] {
        [
            format!("/registry/ipaddresses/{}", self.cluster_ip(n)),
            format!("/registry/endpointslices/default/filler-{n}"),
            format!("/registry/services/specs/default/filler-{n}"),
        ]
    }

    fn cluster_ip(&self, n: u16) -> IpAddr {
        CLUSTER_IPS.host(FIRST_HOST + n).get(self.family)
    }

    fn first_service(&self) -> Value {
        json!({
            "metadata": { "name": "filler-0" },
            "spec": {
                "clusterIP": self.cluster_ip(0),
                "ipFamilies": [self.family.api_name()],
                "ports": [{ "name": "http", "port": 80, "targetPort": 8080 }],
            },
        })
    }

    fn first_slice(&self) -> Value {
        json!({
            "metadata": { "name": "filler-0", "labels": { "kubernetes.io/service-name": "filler-0" } },
            "addressType": self.family.api_name(),
            "ports": [{ "name": "http", "port": 8080 }],
            "endpoints": self.endpoints_of(0).parse::<Value>().unwrap_or_default(),
        })
    }

    /// As the controller writes them. Their addresses are all different, and lead nowhere.
    fn endpoints_of(&self, service: u16) -> String {
        let first = u32::from(service) * u32::from(self.endpoints) + 1;
        let endpoint = |n: u32| {
            let ip: IpAddr = self.family.pick(
                Ipv4Addr::from_bits(0x6440_0000 + n).into(),
                Ipv6Addr::from_bits((0xfd00_0064 << 96) + u128::from(n)).into(),
            );
            format!(
                r#"{{"addresses":["{ip}"],"conditions":{{"ready":true,"serving":true,"terminating":false}},
                "targetRef":{{"kind":"Pod","namespace":"default","name":"pod-{n}",
                "uid":"00000000-0000-4000-8003-{n:012}"}},"nodeName":"elsewhere-{}"}}"#,
                n % 1000
            )
        };
        let all: Vec<_> = (first..)
            .take(self.endpoints.into())
            .map(endpoint)
            .collect();
        format!("[{}]", all.join(","))
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        for kind in (0..3).rev() {
            let keys: Vec<_> = (0..self.services)
                .map(|n| self.keys(n)[kind].clone())
                .collect();
            // Whatever is left makes the next filler fail.
            let _ = self.server.etcd.delete_all(&keys, self.batch());
        }
        let _ = self.await_last(false);
    }
}
