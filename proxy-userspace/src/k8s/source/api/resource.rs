//! Keeps up with one kind of object: a list, then watch after watch, and a list again if need be.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::AsyncBufRead;
use hyper::header::{ACCEPT, HeaderValue};
use kube::{
    api::{ListParams, VersionMatch, WatchParams},
    core::{Request, Status},
};
use serde::Deserialize;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{
    Changes,
    list::{Stub, compact, read_list},
    protobuf,
    servers::{Server, Servers},
    values::Values,
};
use crate::{
    k8s::{
        metrics::Contact,
        retry::{Backoff, answer_in},
    },
    model::{
        Object,
        cluster::{Change, Update},
    },
};

/// The server gives up on a list after a minute.
const LIST_PATIENCE: Duration = Duration::from_secs(65);
/// A server that ends watches sooner is on its way down.
const SHORTEST_WATCH: Duration = Duration::from_millis(500);
/// A watch that fails after this long had worked, so the back-off starts anew.
const SOUND_WATCH: Duration = Duration::from_secs(5);
const UNAVAILABLE_RETRY: Duration = Duration::from_mins(1);

pub struct Resource<O: Object> {
    labels: Option<String>,
    fields: Option<String>,
    is_optional: bool,
    as_change: fn(Update<O::Compact>) -> Change,
}

/// What to ask the server next.
enum Step {
    /// From its cache, with at least this version. Without one, from etcd.
    List(Option<String>),
    Watch(String),
}

impl<O: Object> Resource<O> {
    pub fn new(as_change: fn(Update<O::Compact>) -> Change) -> Self {
        Self {
            labels: None,
            fields: None,
            is_optional: false,
            as_change,
        }
    }

    pub fn with_labels(mut self, selector: &str) -> Self {
        self.labels = Some(selector.to_owned());
        self
    }

    pub fn named(mut self, name: &str) -> Self {
        self.fields = Some(format!("metadata.name={name}"));
        self
    }

    /// A server that does not have it, or does not show it, counts as having no such objects.
    pub fn optional(mut self) -> Self {
        self.is_optional = true;
        self
    }

    /// Asks each server once at most.
    pub async fn list_now(&self, servers: &Servers) -> Result<Change> {
        let mut others = 1..servers.count();
        loop {
            let server = servers.current();
            match self.list(&server, None).await {
                Ok((objects, _)) => return Ok((self.as_change)(objects)),
                Err(error) if !is_unavailable(&error) && others.next().is_some() => {
                    servers.replace(&server);
                }
                Err(error) => {
                    return Err(error.context(format!("listing {} at {server}", O::PLURAL)));
                }
            }
        }
    }

    /// Returns only when nobody listens to `changes` any more.
    pub async fn follow(&self, servers: &Servers, changes: &Changes) -> Result<()> {
        let mut contact = Some(servers.metrics.staleness.track());
        let (mut step, mut backoff) = (Step::List(Some("0".to_owned())), Backoff::default());
        let mut has_listed = false;
        while !changes.is_closed() {
            let (server, start) = (servers.current(), Instant::now());
            let outcome = match &mut step {
                Step::List(oldest) => match self.list(&server, oldest.as_deref()).await {
                    Ok((objects, version)) => {
                        changes.send((self.as_change)(objects)).await?;
                        (step, has_listed) = (Step::Watch(version), true);
                        contact = Some(servers.metrics.staleness.track());
                        continue;
                    }
                    Err(error) => Err(error),
                },
                Step::Watch(version) => {
                    self.watch(&server, version, contact.as_ref(), &mut backoff, changes)
                        .await
                }
            };
            match (&outcome, &mut step) {
                (Ok(()), _) if start.elapsed() > SHORTEST_WATCH => {
                    backoff = Backoff::default();
                    continue;
                }
                (Ok(()), _) => {}
                (Err(error), Step::Watch(version)) if is_out_of_reach(error) => {
                    step = Step::List(Some(version.clone()));
                }
                (Err(error), Step::List(oldest @ Some(_))) if is_out_of_reach(error) => {
                    *oldest = None;
                }
                (Err(error), _) if self.is_optional && is_unavailable(error) => {
                    contact = None;
                    if !std::mem::replace(&mut has_listed, true) {
                        info!("{} cannot be listed, and count as none: {error}", O::PLURAL);
                        changes
                            .send((self.as_change)(Update::Listed(BTreeMap::new())))
                            .await?;
                    }
                    // A server that has just started refuses everybody for a moment.
                    sleep(UNAVAILABLE_RETRY.mul_f64(0.5 + fastrand::f64())).await;
                    continue;
                }
                (Err(error), _) => {
                    warn!("watching {} at {server}: {error:#}", O::PLURAL);
                    // A busy server is not helped by new connections.
                    if status_of(error) != Some(429) || servers.count() > 1 {
                        servers.replace(&server);
                    }
                }
            }
            drop(server);
            let answer = outcome.as_ref().err().and_then(answer_in);
            sleep(backoff.after(answer, Instant::now())).await;
        }
        Ok(())
    }

    async fn list(
        &self,
        server: &Server,
        oldest: Option<&str>,
    ) -> Result<(Update<O::Compact>, String)> {
        let mut request = Self::requests().list(&ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            resource_version: oldest.map(str::to_owned),
            version_match: oldest.map(|_| VersionMatch::NotOlderThan),
            ..ListParams::default()
        })?;
        if protobuf::of(O::KIND).is_some() {
            let either = "application/vnd.kubernetes.protobuf, application/json";
            (request.headers_mut()).insert(ACCEPT, HeaderValue::from_static(either));
        }
        let body = pin!(server.send(request, LIST_PATIENCE).await?);
        read_list::<O>(Values::new(body, LIST_PATIENCE)).await
    }

    /// Moves `version` on with each event, until the server ends the watch.
    async fn watch(
        &self,
        server: &Server,
        version: &mut String,
        contact: Option<&Contact>,
        backoff: &mut Backoff,
        changes: &Changes,
    ) -> Result<()> {
        let seconds = server.watch_seconds();
        let parameters = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let request = Self::requests().watch(&parameters, version)?;
        // Pings find a dead connection. This finds a server that has forgotten the watch.
        let patience = Duration::from_secs((seconds + 5).into());
        let body = pin!(server.send(request, patience.min(LIST_PATIENCE)).await?);
        let (start, _open) = (Instant::now(), contact.map(Contact::open));
        let outcome = self
            .pass_on(Values::new(body, patience), version, contact, changes)
            .await;
        if start.elapsed() > SOUND_WATCH {
            *backoff = Backoff::default();
        }
        outcome
    }

    async fn pass_on(
        &self,
        mut events: Values<impl AsyncBufRead + Unpin>,
        version: &mut String,
        contact: Option<&Contact>,
        changes: &Changes,
    ) -> Result<()> {
        while !events.has_ended().await? {
            let (update, reached) = read_event::<O>(&mut events).await?;
            contact.inspect(|contact| contact.renew());
            if let Some(update) = update {
                changes.send((self.as_change)(update)).await?;
            }
            if let Some(reached) = reached {
                *version = reached;
            }
        }
        contact.inspect(|contact| contact.renew());
        Ok(())
    }

    fn requests() -> Request {
        Request::new(match O::GROUP {
            "" => format!("/api/v1/{}", O::PLURAL),
            group => format!("/apis/{group}/v1/{}", O::PLURAL),
        })
    }
}

#[derive(Deserialize)]
struct Event<T> {
    #[serde(rename = "type")]
    kind: String,
    object: T,
}

/// Returns what has changed, and the version that the watch has reached.
async fn read_event<O: Object>(
    events: &mut Values<impl AsyncBufRead + Unpin>,
) -> Result<(Option<Update<O::Compact>>, Option<String>)> {
    let error = match events.try_next::<Event<O>>().await? {
        Ok(Event { kind, object }) => {
            let (name, version) = (object.name(), object.metadata().resource_version.clone());
            let update = match kind.as_str() {
                "ADDED" | "MODIFIED" => Some(compact(&name, object)),
                "DELETED" => Some(None),
                _ => None,
            };
            return Ok((update.map(|object| Update::Changed(name, object)), version));
        }
        Err(error) => error,
    };
    let Event::<Stub> { kind, object } = events.next().await?;
    let update = match kind.as_str() {
        "BOOKMARK" => None,
        "ERROR" => {
            let mut status = Status::failure(&object.message, "").with_code(object.code);
            status.details = object.details;
            return Err(kube::Error::Api(status.boxed()).into());
        }
        _ => {
            let name = object.report::<O>(&error);
            (kind == "DELETED").then_some(Update::Changed(name, None))
        }
    };
    Ok((update, object.metadata.resource_version))
}

fn status_of(error: &anyhow::Error) -> Option<u16> {
    answer_in(error).map(|status| status.code)
}

/// The version that was asked for is too old for the server, or too new. Any other timeout is a
/// busy server's, which a list from etcd would load further.
fn is_out_of_reach(error: &anyhow::Error) -> bool {
    answer_in(error).is_some_and(|status| {
        status.code == 410 || status.message.contains("Too large resource version")
    })
}

pub fn is_unavailable(error: &anyhow::Error) -> bool {
    matches!(status_of(error), Some(403 | 404))
}
