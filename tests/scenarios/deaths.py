"""Waiting for a bench whose agent dies at each write."""


async def until_despite_deaths(node, condition):
    """Give each agent the time of one wait. A MIG layout takes some thirty of them in a row."""
    while True:
        deaths = len(node.deaths)
        await node.until(lambda before=deaths: len(node.deaths) > before or condition())
        if condition():
            return
