"""Passing each kind of update to the store that owns it."""

from gpuyard.engine.autoscaling.checkpoint import restore_recommender
from gpuyard.engine.cache import node_group_updates
from gpuyard.engine.cache.cache import Cache
from gpuyard.model import updates


def apply_update(cache: Cache, update: updates.Update, now: float) -> None:
    match update:
        case updates.PutPod(pod):
            cache.pods.put(pod, now)
        case updates.RemovePod(uid):
            cache.pods.remove(uid, now)
        case updates.PutNode(node):
            cache.nodes.put(node, now)
        case updates.RemoveNode(name):
            cache.nodes.remove(name)
        case updates.SetNamespace(name, labels):
            cache.set_namespace(name, labels)
        case updates.SetVolumeClaim(name, claim):
            cache.set_volume_claim(name, claim)
        case updates.SetNetworkPool(name, device_pool):
            cache.set_network_pool(name, device_pool)
        case updates.SetAllocation(name, observed):
            cache.claims.set_allocation(name, observed)
        case updates.SetPdb(namespace, name, pdb):
            cache.pdbs.set(namespace, name, pdb)
        case updates.SetQueues(queues):
            cache.set_queues(queues)
        case updates.SetReservations(reservations):
            cache.set_advance_reservations(reservations, now)
        case updates.SetPaused(paused):
            cache.set_paused(paused)

        case updates.SetService(scaler, target):
            cache.services.set(scaler, target)
        case updates.RemoveService(key):
            cache.services.remove(key, now)
        case updates.ObserveService(key, metrics, scraped):
            cache.services.by_key[key].observe(metrics, scraped)
        case updates.ResetService(key):
            cache.services.by_key[key].reset()
        case updates.RestoreService(key, learned):
            restore_recommender(cache.services.by_key[key].recommender, learned, now)

        case updates.SetNodeGroup(pool, spec):
            node_group_updates.set_group(cache, pool, spec)
        case updates.RemoveNodeGroup(key):
            node_group_updates.remove_group(cache, key)
        case updates.ObserveNodeGroup(key, status, joined_before):
            node_group_updates.set_status(cache, key, status, joined_before)
        case updates.ObserveOrphans(statuses, joined_before):
            cache.nodes.refresh(*sorted(cache.node_groups.set_orphans(statuses, joined_before)))
        case updates.FailNodeGroup(key, problem):
            cache.node_groups.by_key[key].back_off(problem, now)
        case updates.BackdateNodeGroup(key, since):
            cache.node_groups.by_key[key].backdate(since)
        case updates.RestoreNodeGroup(key, checkpoint):
            cache.node_groups.by_key[key].restore(checkpoint)
        case updates.SetDaemons(daemons):
            cache.node_groups.set_daemons(daemons)

        case updates.SetSharings(sharings):
            cache.partitions.set_sharings(sharings)
            cache.nodes.refresh(*cache.nodes.observed)
        case updates.ObserveGpus(name, readings):
            if name in cache.nodes.observed:
                cache.health.note_readings(cache.nodes.observed[name], readings, now)
                cache.idle_gpus.note_readings(readings, now)
        case updates.CancelRepartition(name):
            cache.cancel_repartition(name, now)
        case updates.RereadNodeRecords():
            cache.nodes.reread_records(now)
        case _:
            raise TypeError(f"the engine has no store for {update!r}")
