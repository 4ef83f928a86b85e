function Link(link)
  -- Until pyproject.toml has a repository under [project.urls], nbdev's "source" links lead nowhere.
  if link.target:match("^/blob/") then
    return {}
  end
  -- nbdev links any code that is also a function's name, but a plain word such as `train` seldom means that function.
  local first = link.content[1]
  if first and first.t == "Code" and first.text:match("^%l+$") and link.target:match("^/.*%.html#") then
    return link.content
  end
  -- Few methods have a heading of their own, so a method's name leads to its class.
  link.target = link.target:gsub("^(/.*%.html#[%w_]+)%.[%w_]+$", "%1")
  return link
end
