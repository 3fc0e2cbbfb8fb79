"""What workers have sent to their driver: incidents, LFS content, and edits in no receipt."""

from collections.abc import Iterator

from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.repo.packs import unpack
from handrail.runtime.repo.workspace import GitWorkspace
from handrail.state import Incident, Kind
from handrail.store.parcels import Parcels


def take_news(parcels: Parcels, workspace: GitWorkspace | None) -> Iterator[Incident]:
    for parcel in parcels.listed("news"):
        if "incident" in parcel.label:
            yield Incident.model_validate(parcel.label["incident"])
        elif workspace and "lfs" in parcel.label:
            if store := workspace.repository.lfs:
                store.add(parcels.content(parcel))
        elif workspace:
            try:
                unpack(workspace.trees.gitdir, parcels.content(parcel))
                workspace.repository.keep(workspace.trees.gitdir, **parcel.label["edits"])
            except (WorkspaceError, OSError) as error:
                said = f"a worker's edits could not be put under a ref: {error}"
                yield Incident(kind=Kind.NOTICE, reason=said)
        parcels.remove(parcel)
