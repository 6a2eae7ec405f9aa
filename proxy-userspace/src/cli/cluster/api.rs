//! The requests that these commands make of the API server. Each has a deadline and a size limit.

use std::{path::Path, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use futures::TryStreamExt as _;
use kube::{
    Client,
    api::{AttachParams, ListParams, LogParams},
    config::Kubeconfig,
    core::{Request, Status},
};
use serde::{Deserialize, de::DeserializeOwned};

use super::objects::CONTAINER;
use crate::k8s::{client, client::proxy, source::api::from_kubeconfig};

const LONGEST_ANSWER: usize = 64 << 20;
const LOG_LINES: i64 = 2000;
const LOG_BYTES: i64 = 4 << 20;
const PAGE: u32 = 500;

pub struct Api {
    client: Client,
    pub namespace: String,
    patience: Duration,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: Continuation,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct Continuation {
    #[serde(rename = "continue")]
    token: Option<String>,
}

impl Api {
    /// Finds the cluster as kubectl does.
    pub async fn connect(
        kubeconfig: Option<&Path>,
        context: Option<&str>,
        namespace: &str,
        patience: Duration,
    ) -> Result<Self> {
        let file = kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let mut file = file
            .map_err(|error| anyhow!("{error}"))
            .context("reading the kubeconfig")?;
        file.current_context = context.map(str::to_owned).or(file.current_context);
        let (config, proxy_url) = from_kubeconfig(file, None)
            .await
            .context("the kubeconfig")?;
        let proxy = proxy::choose(&config.cluster_url, proxy_url.as_deref(), proxy::variable)?;
        Ok(Self {
            client: client::for_upgrades(&config, proxy.as_ref())?,
            namespace: namespace.to_owned(),
            patience,
        })
    }

    /// The path of a collection in the agents' namespace.
    pub fn path_of(&self, resource: &str) -> String {
        format!("/api/v1/namespaces/{}/{resource}", self.namespace)
    }

    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        filter: ListParams,
    ) -> Result<Vec<T>> {
        let (mut items, mut parameters) = (Vec::new(), filter.limit(PAGE));
        loop {
            let request = Request::new(path).list(&parameters)?;
            let page = self
                .in_time(async { self.client.request::<Page<T>>(request).await.map_err(plain) });
            let page = page.await.with_context(|| format!("listing {path}"))?;
            items.extend(page.items.into_iter().flatten());
            parameters.continue_token = page.metadata.token.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                return Ok(items);
            }
        }
    }

    /// The end of a container's log, or of its last run's.
    pub async fn log(&self, pod: &str, container: &str, previous: bool) -> Result<String> {
        let parameters = LogParams {
            container: Some(container.to_owned()),
            previous,
            tail_lines: Some(LOG_LINES),
            limit_bytes: Some(LOG_BYTES),
            ..LogParams::default()
        };
        let request = Request::new(self.path_of("pods")).logs(pod, &parameters)?;
        self.in_time(async { self.client.request_text(request).await.map_err(plain) })
            .await
    }

    /// Runs `sluice ARGUMENTS --output=json` in an agent's pod. Exit code 1 is an answer too.
    pub async fn ask<T: DeserializeOwned>(&self, pod: &str, arguments: &[&str]) -> Result<T> {
        let command = [&["sluice"], arguments, &["--output=json"]].concat();
        let [output, errors, status] = self.in_time(self.exec(pod, command)).await?;
        let status: Status = serde_json::from_slice(&status).context("the answer was cut short")?;
        let mut causes = status.details.iter().flat_map(|it| &it.causes);
        let says_no = causes.any(|cause| cause.reason == "ExitCode" && cause.message == "1");
        if status.is_success() || says_no && !output.is_empty() {
            return serde_json::from_slice(&output)
                .context("the answer is not the JSON that it should be");
        }
        let errors = String::from_utf8_lossy(&errors);
        match errors.trim() {
            "" => bail!("{}", status.message),
            errors => bail!("{}", errors.trim_start_matches("sluice: ")),
        }
    }

    /// Returns what came on the channels 1 to 3: the output, the errors, and how the command ended.
    async fn exec(&self, pod: &str, command: Vec<&str>) -> Result<[Vec<u8>; 3]> {
        let parameters = AttachParams::default().container(CONTAINER);
        let request = Request::new(self.path_of("pods")).exec(pod, command, &parameters)?;
        let mut messages = self
            .client
            .connect(request)
            .await
            .map_err(plain)?
            .into_stream();
        let mut channels: [Vec<u8>; 3] = Default::default();
        // The first message on each channel may be empty.
        while channels[2].is_empty()
            && let Some(message) = messages.try_next().await?
        {
            if message.is_binary()
                && let [number @ 1..=3, data @ ..] = &*message.into_data()
            {
                let channel = &mut channels[usize::from(number - 1)];
                ensure!(
                    channel.len() + data.len() <= LONGEST_ANSWER,
                    "the answer is longer than {} MiB",
                    LONGEST_ANSWER >> 20
                );
                channel.extend_from_slice(data);
            }
        }
        Ok(channels)
    }

    async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(self.patience, request).await;
        outcome.map_err(|_| anyhow!("no answer in {:?}", self.patience))?
    }
}

/// kube says each cause several times over.
fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        other => anyhow!("{}", anyhow::Error::from(other).root_cause()),
    }
}
