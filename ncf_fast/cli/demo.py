"""`ncf-fast demo`."""

from argparse import Namespace

from ..data import planted_interactions, split
from ..fitted.evaluation import evaluate
from ..recommender import Recommender
from .evaluate import print_metrics


def run(arguments: Namespace) -> None:
    data = planted_interactions()
    print(f"Generated (synthetic) data: {data.num_users:,} listeners, {data.num_items:,} tracks.")
    print("Each listener favours one genre. The ids show it to you, but not to the model.")
    print("Training with no options. A first run also compiles the kernels.\n", flush=True)
    train, test = split(data, method="random", random_state=0)
    recommender = Recommender(random_state=0).fit(train, show_progress=True)

    print("\nOn held-out plays, ranking the whole catalog:")
    print_metrics(evaluate(recommender, test, baseline=True))
    print("\nRecommendations:")
    for user in recommender.user_ids_[:: data.num_users // 4 + 1]:
        print(f"  {user}: {', '.join(recommender.recommend(user, k=4)[0])}")
    print("\nWith your own file:")
    print("  ncf-fast fit clicks.csv --output model.safetensors")
    print("  ncf-fast recommend model.safetensors --all --output top10.csv")
