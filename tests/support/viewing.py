"""Works a page's first graph as a reader does: with keys and the pointer."""


def titles(tab, selector=".box"):
    tab.locator(".canvas").first.scroll_into_view_if_needed()
    tab.locator(".box").first.wait_for()
    return tab.locator(f"{selector} > text:first-of-type").all_text_contents()


def middle(tab, selector):
    area = tab.locator(selector).first.bounding_box()
    return area["x"] + area["width"] / 2, area["y"] + area["height"] / 2


def in_view(tab, selector):
    (x, y), canvas = middle(tab, selector), tab.locator(".canvas").first.bounding_box()
    return 0 < x - canvas["x"] < canvas["width"] and 0 < y - canvas["y"] < canvas["height"]


def search(tab, words):
    tab.locator(".viewer input").first.click()
    tab.keyboard.press("ControlOrMeta+a")
    tab.keyboard.type(words)
    tab.keyboard.press("Enter")


def press(tab, button):
    tab.locator(f".viewer [data-do={button}]").first.click()


def drag(tab, start, right, down):
    tab.mouse.move(*start)
    tab.mouse.down()
    tab.mouse.move(start[0] + right, start[1] + down, steps=5)
    tab.mouse.up()
